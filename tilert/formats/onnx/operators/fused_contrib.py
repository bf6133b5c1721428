"""The operators into which ONNX Runtime's optimisers fuse standard ones.

Each is taken apart again, since tilert's own passes do the fusing.
"""

from collections.abc import Sequence
from typing import Any

from tilert.dtypes import INT32
from tilert.errors import UnsupportedError
from tilert.formats.importer import forwards
from tilert.formats.onnx.operators import linear, normalization, windows
from tilert.formats.onnx.registry import IMPORTERS, Context, imports
from tilert.graph.core import Value
from tilert.lowering import activations, compose, indexing
from tilert.lowering.functions import plus, wide_sum
from tilert.ops.base import require

ACTIVATIONS = {
    "Clip": ("min", "max"),
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "HardSwish": (),
    "LeakyRelu": ("alpha",),
    "Relu": (),
    "Selu": ("alpha", "gamma"),
    "Sigmoid": (),
    "Softplus": (),
    "Softsign": (),
    "Tanh": (),
    "ThresholdedRelu": ("alpha",),
}
"""The operators that may end a fused one, with their attributes in the order that it lists them."""


@imports("com.microsoft::Gelu", "com.microsoft::BiasGelu", "com.microsoft::FastGelu")
def gelu(context: Context, x: Value, bias: Value | None = None) -> Value:
    return activations.gelu(plus(x, bias), approximate=context.op_type.endswith("FastGelu"))


@imports("com.microsoft::QuickGelu")
def quick_gelu(_: Context, x: Value, *, alpha: float = 1.702) -> Value:
    return activations.swish(x, alpha)


@imports("com.microsoft::FusedConv")
@forwards(windows.conv)
def fused_conv(
    context: Context,
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Value:
    y = plus(windows.conv(context, x, w, bias, **window), residual)
    names = ACTIVATIONS.get(activation, ())
    y = _activate(context, y, activation, dict(zip(names, activation_params, strict=False)))
    require(len(activation_params) == len(names), f"it needs {len(names)} activation_params")
    return y


@imports("com.microsoft::FusedGemm")
@forwards(linear.gemm)
def fused_gemm(
    context: Context,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **settings: Any,
) -> Value:
    named = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    given = {name: value for name, value in named.items() if value is not None}
    return _activate(context, linear.gemm(context, a, b, c, **settings), activation, given)


def _activate(context: Context, x: Value, op_type: str, attributes: dict[str, float]) -> Value:
    if not op_type:
        return x
    if op_type not in ACTIVATIONS:
        raise UnsupportedError(f'tilert does not support the activation "{op_type}"')
    y: Value = IMPORTERS[op_type].function(context._replace(op_type=op_type), x, **attributes)
    return y


@imports("com.microsoft::FusedMatMul")
def fused_matmul(
    _: Context,
    a: Value,
    b: Value,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, rows_first: int, transposed: int) -> Value:
        x = compose.move_axis(x, 0, -2) if rows_first else x
        return compose.move_axis(x, -1, -2) if transposed and x.rank > 1 else x

    y = compose.matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return y if alpha == 1 else y * alpha


@imports("com.microsoft::SkipLayerNormalization")
def skip_layer_norm(
    context: Context,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = wide_sum(x, skip, bias)
    y, *statistics = normalization.layer_normalization(
        context, total, scale, shift, epsilon=epsilon
    )
    return [compose.cast(y, x.dtype), *statistics, compose.cast(total, x.dtype)]


@imports("com.microsoft::SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    context: Context,
    x: Value,
    skip: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    """It does not centre, so the mean that it gives is 0."""
    total = wide_sum(x, skip, bias)
    y, inverse = normalization.rms_normalization(context, total, scale, epsilon=epsilon)
    mean = compose.zeros(inverse, inverse.shape)
    return [y, mean, inverse, compose.cast(total, x.dtype)]


@imports("com.microsoft::EmbedLayerNormalization")
def embed_layer_norm(
    context: Context,
    words: Value,
    segments: Value | None,
    word_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    """Its second output counts the words of each row that the mask keeps."""
    require(words.rank == 2, "its words must be (batch, sequence)")
    require((segments is None) == (segment_table is None), "segments and their table go together")
    require(mask_index_type in (0, 1), f"mask_index_type cannot be {mask_index_type}")
    graph = context.graph
    positions = indexing.arange(graph, words.shape[1]) if positions is None else positions
    lookups = (word_table, words), (position_table, positions), (segment_table, segments)
    rows = (indexing.gather(x, i) for x, i in lookups if x is not None and i is not None)
    total = wide_sum(*rows)
    y = normalization.layer_normalization(context, total, scale, shift, epsilon=epsilon)[0]
    mask = compose.full(graph, words.shape, 0, INT32) if mask is None else mask
    lengths = compose.reduce(mask, "sum", [1], keep=False)
    return [compose.cast(y, word_table.dtype), lengths, compose.cast(total, word_table.dtype)]
