"""Reductions, and the normalisations that are made of them."""

from math import prod

from tilert.dtypes import INT64, UINT8, kind
from tilert.formats.tflite.operators.elementwise import activate
from tilert.formats.tflite.registry import OpContext, Sees, imports
from tilert.graph.core import Value, constant_like, elementwise
from tilert.lowering import compose, functions, norms
from tilert.lowering.quantisation import quantise
from tilert.ops.reductions import Reducer

REDUCERS: dict[str, Reducer] = {
    "SUM": "sum",
    "MEAN": "mean",
    "REDUCE_PROD": "prod",
    "REDUCE_MAX": "max",
    "REDUCE_MIN": "min",
    "REDUCE_ANY": "max",
    "REDUCE_ALL": "min",
}
EXTREMES = {"REDUCE_MAX", "REDUCE_MIN"}
"""LiteRT copies the largest or smallest integer of a quantised tensor, whatever the scales."""
SMALLEST_NORM = 1e-6
"""What L2_NORMALIZATION divides by, at least."""


@imports(*REDUCERS.keys() - EXTREMES)
@imports(*EXTREMES, sees=Sees.STORED)
def reduce(context: OpContext, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    listed = context.integers(axes)[0] if x.rank else []  # a scalar ignores them
    chosen = sorted({compose.axis_of(axis, x.rank) for axis in listed})
    reducer = REDUCERS[context.operator.kind]
    if reducer != "mean" or kind(x.dtype) == "f":
        return compose.reduce(x, reducer, chosen, keep=keep_dims)
    total = compose.reduce(compose.cast(x, INT64), "sum", chosen, keep=keep_dims)
    count = constant_like(total, max(1, prod(x.shape[axis] for axis in chosen)))
    return compose.cast(functions.divide(total, count), x.dtype)


@imports("ARG_MAX", "ARG_MIN", sees=Sees.STORED)
def locate(context: OpContext, x: Value, axis: Value) -> Value:
    found = functions.locate(x, context.integer(axis), largest=context.operator.kind == "ARG_MAX")
    return compose.cast(found, context.output_type)


@imports("CUMSUM")
def cumsum(
    context: OpContext, x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False
) -> Value:
    along = context.integer(axis)
    return functions.accumulate(x, "sum", along, exclusive=exclusive, reverse=reverse)


@imports("SOFTMAX")
def softmax(context: OpContext, x: Value, *, beta: float = 0) -> Value:
    y = compose.softmax(x if beta == 1 else x * beta, -1)
    if context.output_type == UINT8 and (declared := context.operator.outputs[0].quantisation):
        # LiteRT writes a probability of 0 as 0, whichever zero point the output declares.
        return quantise(y, declared.scale, None, UINT8, axis=declared.axis)
    return y


@imports("LOG_SOFTMAX")
def log_softmax(_: OpContext, x: Value) -> Value:
    return norms.log_softmax(x, [-1])


@imports("L2_NORMALIZATION")
def l2_normalization(_: OpContext, x: Value, *, activation: str | None = None) -> Value:
    norm = elementwise("sqrt", compose.reduce(x * x, "sum", [-1]))
    return activate(x / compose.clip(norm, SMALLEST_NORM), activation)


@imports("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(
    _: OpContext, x: Value, *, radius: int = 0, bias: float = 0, alpha: float = 0, beta: float = 0
) -> Value:
    return norms.local_response(x, radius, radius, bias=bias, alpha=alpha, beta=beta)
