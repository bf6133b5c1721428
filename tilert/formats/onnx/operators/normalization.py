"""Norms and softmax."""

from math import prod

from tilert.errors import UnsupportedError
from tilert.formats.onnx.registry import Context, imports
from tilert.graph import compose
from tilert.graph.core import Value, elementwise


@imports("BatchNormalization")
def batch_normalization(
    context: Context,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
) -> Value:
    if context.output_count > 1:
        raise UnsupportedError("batch normalisation in training mode")
    factor = scale / elementwise("sqrt", variance + epsilon)
    per_channel = (-1, *[1] * (x.rank - 2))
    shift = compose.reshape(bias - mean * factor, per_channel)
    return x * compose.reshape(factor, per_channel) + shift


@imports("Softmax")
def softmax(context: Context, x: Value, *, axis: int | None = None) -> Value:
    if context.opset >= 13:
        return compose.softmax(x, -1 if axis is None else axis)
    first = compose.axis_of(1 if axis is None else axis, x.rank)
    rows = compose.reshape(x, (*x.shape[:first], prod(x.shape[first:])))
    return compose.reshape(compose.softmax(rows, -1), x.shape)
