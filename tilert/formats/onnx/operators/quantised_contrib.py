"""The quantised operators of the com.microsoft domain that ONNX Runtime's quantiser emits.

Each dequantises its inputs, does the work of a standard operator in float32, and quantises.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tilert.dtypes import FLOAT32
from tilert.formats.importer import forwards
from tilert.formats.onnx.operators import recurrent, windows
from tilert.formats.onnx.operators.activations import leaky_relu
from tilert.formats.onnx.operators.fused_contrib import embed_layer_norm
from tilert.formats.onnx.operators.linear import gemm
from tilert.formats.onnx.operators.quantised import dynamic_quantize_linear
from tilert.formats.onnx.operators.reductions import over_rows
from tilert.formats.onnx.registry import Context, imports
from tilert.graph.core import Value, elementwise
from tilert.lowering import compose
from tilert.lowering.functions import plus, where, widened
from tilert.lowering.quantisation import dequantise, quantise
from tilert.ops.base import require


@imports("com.microsoft::QLinearAdd", "com.microsoft::QLinearMul")
def binary(
    context: Context,
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
) -> Value:
    left, right = dequantise(a, a_scale, a_zero), dequantise(b, b_scale, b_zero)
    y = left + right if context.op_type.endswith("Add") else left * right
    return quantise(y, y_scale, y_zero, a.dtype)


def _import_unary(op_type: str) -> Callable[[Callable[..., Value]], None]:
    """Registers a function of a context, a real tensor and attributes."""

    def register(function: Callable[..., Value]) -> None:
        @imports(f"com.microsoft::{op_type}")
        @forwards(function)
        def unary(
            context: Context,
            x: Value,
            x_scale: Value,
            x_zero: Value | None,
            y_scale: Value,
            y_zero: Value | None = None,
            **attributes: Any,
        ) -> Value:
            y = function(context, dequantise(x, x_scale, x_zero), **attributes)
            return quantise(y, y_scale, y_zero, x.dtype)

    return register


@_import_unary("QLinearSigmoid")
def sigmoid(_: Context, x: Value) -> Value:
    return elementwise("logistic", x)


_import_unary("QLinearLeakyRelu")(leaky_relu)


@_import_unary("QLinearSoftmax")
def softmax(_: Context, x: Value, *, opset: int, axis: int = -1) -> Value:
    return over_rows(compose.softmax, x, axis, opset)


@_import_unary("QLinearGlobalAveragePool")
def global_average_pool(_: Context, x: Value, *, channels_last: int = 0) -> Value:
    return compose.reduce(x, "mean", range(1, x.rank - 1) if channels_last else range(2, x.rank))


@_import_unary("QLinearAveragePool")
@forwards(windows.average_pool, without=("dilations",))
def average_pool(
    context: Context,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    channels_last: int = 0,
    **window: Any,
) -> Value:
    x = windows.channels_first(x) if channels_last else x
    y = windows.average_pool(context, x, kernel_shape=kernel_shape, **window)
    return windows.channels_last(y) if channels_last else y


@imports("com.microsoft::QLinearConcat")
def concat(_: Context, y_scale: Value, y_zero: Value, *inputs: Value, axis: int) -> Value:
    require(inputs and len(inputs) % 3 == 0, "each tensor needs a scale and a zero point")
    real = map(dequantise, inputs[::3], inputs[1::3], inputs[2::3])
    return compose.concat([quantise(x, y_scale, y_zero, y_zero.dtype) for x in real], axis)


@imports("com.microsoft::QLinearWhere")
def choose(
    _: Context,
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    y = where(condition, dequantise(a, a_scale, a_zero), dequantise(b, b_scale, b_zero))
    return quantise(y, y_scale, y_zero, y_zero.dtype)


@imports("com.microsoft::QGemm")
def quantised_gemm(
    context: Context,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """`c` counts in the units of the product. Without a scale, the output is real."""
    rows, columns = dequantise(a, 1, a_zero), dequantise(b, 1, b_zero, axis=0 if transB else 1)
    bias = None if c is None else compose.cast(c, FLOAT32)
    sums = gemm(context, rows, columns, bias, transA=transA, transB=transB)
    y = dequantise(sums, a_scale * b_scale * alpha, axis=-1)
    if y_scale is None:
        return y
    return quantise(y, y_scale, y_zero, a.dtype if y_zero is None else y_zero.dtype)


@imports("com.microsoft::MatMulIntegerToFloat")
def scaled_product(
    _: Context,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = compose.matmul(dequantise(a, 1, a_zero, axis=-1), dequantise(b, 1, b_zero, axis=-1))
    return plus(compose.cast(sums * (widened(a_scale) * widened(b_scale)), a_scale.dtype), bias)


@imports("com.microsoft::DynamicQuantizeMatMul")
def dynamic_product(
    context: Context,
    a: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    a, a_scale, a_zero = dynamic_quantize_linear(context, a)
    return scaled_product(context, a, b, a_scale, b_scale, a_zero, b_zero, bias)


@imports("com.microsoft::DynamicQuantizeLSTM")
@forwards(recurrent.lstm)
def hybrid_lstm(
    context: Context,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    hidden: Value | None,
    cell: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    **settings: Any,
) -> list[Value]:
    """Only the weights are quantised here. ONNX Runtime also rounds the input and each state."""

    def weights(q: Value, *parameters: Value) -> Value:
        scale, zero = (compose.reshape(item, (q.shape[0], -1, 1)) for item in parameters)
        return dequantise(compose.move_axis(q, 1, 2), scale, zero)

    w, r = weights(w, w_scale, w_zero), weights(r, r_scale, r_zero)
    return recurrent.lstm(context, x, w, r, bias, lengths, hidden, cell, peepholes, **settings)


@imports("com.microsoft::QEmbedLayerNormalization")
def quantised_embeddings(
    context: Context, words: Value, segments: Value | None, *rest: Any, epsilon: float = 1e-12
) -> list[Value]:
    """After three tables, a scale and a shift come the mask, their scales and their zero points."""
    require(len(rest) == 16, "it needs 18 inputs")
    triples = zip(rest[:5], rest[6:11], rest[11:], strict=True)
    real: list[Any] = [None if q is None else dequantise(q, *parts) for q, *parts in triples]
    return embed_layer_norm(context, words, segments, *[*real, rest[5]], epsilon=epsilon)
