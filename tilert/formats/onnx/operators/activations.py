"""Activations."""

from collections.abc import Callable

from tilert.formats.onnx.registry import Context, imports
from tilert.graph.core import Value
from tilert.lowering import activations, compose
from tilert.lowering.functions import real, where
from tilert.ops.base import common_type, require

PLAIN = {
    "HardSwish": activations.hard_swish,
    "Mish": activations.mish,
    "Softplus": activations.softplus,
    "Softsign": activations.softsign,
}
"""The activations without attributes."""

WITH_ALPHA: dict[str, Callable[[Value, float], Value]] = {
    "Celu": activations.celu,
    "Elu": activations.elu,
    "Swish": activations.swish,
    "ThresholdedRelu": activations.thresholded_relu,
}
"""The activations whose one attribute is an alpha that defaults to 1."""


@imports("LeakyRelu")
def leaky_relu(_: Context, x: Value, *, alpha: float = 0.01) -> Value:
    return activations.leaky_relu(x, alpha)


@imports("PRelu")
def prelu(_: Context, x: Value, slope: Value) -> Value:
    common_type("fiu", x.spec, slope.spec)
    require(compose.stretches(slope, x.shape), "its slope must stretch to its input")
    return activations.leaky_relu(x, slope)


@imports(*PLAIN)
def plain(context: Context, x: Value) -> Value:
    return PLAIN[context.op_type](x)


@imports(*WITH_ALPHA)
def with_alpha(context: Context, x: Value, *, alpha: float = 1) -> Value:
    return WITH_ALPHA[context.op_type](x, alpha)


@imports("Selu")
def selu(_: Context, x: Value, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Value:
    return activations.selu(x, alpha, gamma)


@imports("HardSigmoid")
def hard_sigmoid(_: Context, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return activations.hard_sigmoid(x, alpha, beta)


@imports("Gelu")
def gelu(_: Context, x: Value, *, approximate: str = "none") -> Value:
    require(approximate in ("none", "tanh"), f'approximate cannot be "{approximate}"')
    return activations.gelu(x, approximate=approximate == "tanh")


@imports("Shrink")
def shrink(_: Context, x: Value, *, bias: float = 0, lambd: float = 0.5) -> Value:
    wide = real(x)
    above = where(wide <= lambd, 0, wide - bias)
    return compose.cast(where(wide < -lambd, wide + bias, above), x.dtype)
