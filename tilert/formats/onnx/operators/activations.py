"""Activations, and Dropout."""

from tilert.dtypes import BOOL
from tilert.errors import UnsupportedError
from tilert.formats.onnx.registry import Context, imports
from tilert.graph.core import Value
from tilert.lowering import activations, compose
from tilert.lowering.functions import real, where
from tilert.ops.base import broadcast_shapes, common_type, require


@imports("LeakyRelu")
def leaky_relu(_: Context, x: Value, *, alpha: float = 0.01) -> Value:
    return activations.leaky_relu(x, alpha)


@imports("PRelu")
def prelu(_: Context, x: Value, slope: Value) -> Value:
    common_type("fiu", x.spec, slope.spec)
    require(
        broadcast_shapes(x.shape, slope.shape) == x.shape, "its slope must stretch to its input"
    )
    return activations.leaky_relu(x, slope)


@imports("ThresholdedRelu")
def thresholded_relu(_: Context, x: Value, *, alpha: float = 1) -> Value:
    return activations.thresholded_relu(x, alpha)


@imports("Elu")
def elu(_: Context, x: Value, *, alpha: float = 1) -> Value:
    return activations.elu(x, alpha)


@imports("Selu")
def selu(_: Context, x: Value, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Value:
    return activations.selu(x, alpha, gamma)


@imports("Celu")
def celu(_: Context, x: Value, *, alpha: float = 1) -> Value:
    return activations.celu(x, alpha)


@imports("HardSigmoid")
def hard_sigmoid(_: Context, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return activations.hard_sigmoid(x, alpha, beta)


@imports("HardSwish")
def hard_swish(_: Context, x: Value) -> Value:
    return activations.hard_swish(x)


@imports("Swish")
def swish(_: Context, x: Value, *, alpha: float = 1) -> Value:
    return activations.swish(x, alpha)


@imports("Gelu")
def gelu(_: Context, x: Value, *, approximate: str = "none") -> Value:
    require(approximate in ("none", "tanh"), f'approximate cannot be "{approximate}"')
    return activations.gelu(x, approximate=approximate == "tanh")


@imports("Softplus")
def softplus(_: Context, x: Value) -> Value:
    return activations.softplus(x)


@imports("Softsign")
def softsign(_: Context, x: Value) -> Value:
    return activations.softsign(x)


@imports("Mish")
def mish(_: Context, x: Value) -> Value:
    return activations.mish(x)


@imports("Shrink")
def shrink(_: Context, x: Value, *, bias: float = 0, lambd: float = 0.5) -> Value:
    wide = real(x)
    above = where(wide <= lambd, 0, wide - bias)
    return compose.cast(where(wide < -lambd, wide + bias, above), x.dtype)


@imports("Dropout")
def dropout(
    context: Context,
    x: Value,
    rate: Value | None = None,
    training: Value | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
) -> tuple[Value, Value]:
    """Outside training it drops nothing, whatever the ratio and the seed."""
    graph = context.graph
    trains = training is not None and graph.read(training)[0].any()
    if trains and (rate is None or graph.read(rate)[0].any()):
        raise UnsupportedError("Dropout in training mode; export the model for inference")
    return x, compose.expand(graph.constant(1, BOOL if context.opset >= 10 else x.dtype), x.shape)
