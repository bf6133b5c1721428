"""The operators that draw random numbers."""

from collections.abc import Mapping, Sequence

from onnx import TensorProto

from tilert.formats.onnx.body import BodyNode
from tilert.formats.onnx.registry import Context, imports
from tilert.formats.onnx.tensors import dtype_of
from tilert.graph.constant import Constant
from tilert.graph.core import Value, constant_like
from tilert.lowering import compose, random
from tilert.ops.base import TensorSpec, require


@imports("RandomNormal")
def normal(
    context: Context,
    *,
    shape: Sequence[int],
    dtype: int = TensorProto.FLOAT,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
) -> Value:
    spec = TensorSpec(tuple(shape), dtype_of(dtype))
    return random.normal(context.graph, spec, _own(seed), mean, scale)


@imports("RandomNormalLike")
def normal_like(
    context: Context,
    x: Value,
    *,
    dtype: int = 0,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
) -> Value:
    return random.normal(context.graph, _like(x, dtype), _own(seed), mean, scale)


@imports("RandomUniform")
def uniform(
    context: Context,
    *,
    shape: Sequence[int],
    dtype: int = TensorProto.FLOAT,
    low: float = 0,
    high: float = 1,
    seed: float | None = None,
) -> Value:
    spec = TensorSpec(tuple(shape), dtype_of(dtype))
    return random.uniform(context.graph, spec, _own(seed), low, high)


@imports("RandomUniformLike")
def uniform_like(
    context: Context,
    x: Value,
    *,
    dtype: int = 0,
    low: float = 0,
    high: float = 1,
    seed: float | None = None,
) -> Value:
    return random.uniform(context.graph, _like(x, dtype), _own(seed), low, high)


@imports("Bernoulli")
def bernoulli(_: Context, chances: Value, *, dtype: int = 0, seed: float | None = None) -> Value:
    return compose.cast(random.bernoulli(chances, _own(seed)), _like(chances, dtype).dtype)


@imports("Multinomial")
def multinomial(
    _: Context,
    logits: Value,
    *,
    dtype: int = TensorProto.INT32,
    sample_size: int = 1,
    seed: float | None = None,
) -> Value:
    return random.multinomial(logits, sample_size, dtype_of(dtype), _own(seed))


@imports("Dropout")
def dropout(
    context: Context,
    x: Value,
    rate: Value | None = None,
    training: Value | None = None,
    *,
    ratio: float = 0.5,
    seed: int | None = None,
) -> tuple[Value, Value]:
    """Outside training it drops nothing, whatever the ratio and the seed."""
    graph = context.graph
    if training is not None and graph.read(training)[0].any():
        ratio = ratio if rate is None else float(graph.read(rate)[0].item())
        require(0 <= ratio < 1, f"its ratio must be at least 0 and below 1, not {ratio}")
        if ratio:
            return random.dropout(x, ratio, _own(seed))
    kept = graph.constant(True) if context.opset >= 10 else constant_like(x, 1)
    return x, compose.expand(kept, x.shape)


def may_draw(node: BodyNode, fixed: Mapping[str, Constant]) -> bool:
    """Whether a node may draw random numbers. `fixed` are the tensors that no run can change."""
    if node.lower is not dropout:
        return node.lower in _ALWAYS_RANDOM
    flags = (fixed.get(name) for name in node.inputs[2:])
    return any(not isinstance(flag, Constant) or flag.array().any() for flag in flags)


_ALWAYS_RANDOM = frozenset({normal, normal_like, uniform, uniform_like, bernoulli, multinomial})


def _like(x: Value, dtype: int) -> TensorSpec:
    return TensorSpec(x.shape, dtype_of(dtype) if dtype else x.dtype)


def _own(seed: float | None) -> random.Seed:
    return None if seed is None else [seed]
