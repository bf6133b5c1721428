"""Activations, composed of elementwise functions. A pass fuses each into one loop.

NaN stays NaN in all of them.
"""

from math import pi, sqrt

from tilert.graph.core import Value, elementwise
from tilert.lowering.compose import clip
from tilert.lowering.functions import rounds_once, where


@rounds_once
def leaky_relu(x: Value, slope: Value | float) -> Value:
    """With a tensor of slopes, this is PReLU."""
    return where(x < 0, x * slope, x)


@rounds_once
def thresholded_relu(x: Value, threshold: float) -> Value:
    return where(x <= threshold, 0, x)


@rounds_once
def elu(x: Value, alpha: float = 1) -> Value:
    return where(x < 0, (elementwise("exp", x) - 1) * alpha, x)


@rounds_once
def selu(x: Value, alpha: float, gamma: float) -> Value:
    return elu(x, alpha) * gamma


@rounds_once
def celu(x: Value, alpha: float) -> Value:
    return where(x < 0, (elementwise("exp", x / alpha) - 1) * alpha, x)


@rounds_once
def hard_sigmoid(x: Value, slope: float = 1 / 6, offset: float = 0.5) -> Value:
    return clip(x * slope + offset, 0, 1)


@rounds_once
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x)


@rounds_once
def swish(x: Value, alpha: float = 1) -> Value:
    return x * elementwise("logistic", x if alpha == 1 else x * alpha)


@rounds_once
def gelu(x: Value, *, approximate: bool = False) -> Value:
    if approximate:
        # The usual (1 + tanh(u)) / 2 equals logistic(2 u), which keeps its digits for negative u.
        factor = 2 * sqrt(2 / pi)
        return x * elementwise("logistic", x * (x * x * (0.044715 * factor) + factor))
    return x * 0.5 * (elementwise("erf", x * sqrt(0.5)) + 1)


@rounds_once
def softplus(x: Value) -> Value:
    """Computes log(1 + exp(x)) in a form that cannot overflow."""
    tail = elementwise("log1p", elementwise("exp", -elementwise("abs", x)))
    return elementwise("relu", x) + tail


@rounds_once
def softsign(x: Value) -> Value:
    return x / (elementwise("abs", x) + 1)


@rounds_once
def mish(x: Value) -> Value:
    return x * elementwise("tanh", softplus(x))
