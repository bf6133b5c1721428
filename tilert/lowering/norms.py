"""Normalisations, as reductions and elementwise functions.

The tensor itself is never reshaped, so that it can be cut along any axis, in any layout: only
the statistics are global.
"""

from collections.abc import Sequence

from tilert.graph.core import Value, elementwise
from tilert.lowering import compose
from tilert.lowering.functions import add_all, power, rounds_once, where
from tilert.lowering.padding import pad_axis
from tilert.ops.base import require

NARROW_WINDOW = 11
"""Up to this many neighbours are added one by one, which takes a single pass over the tensor."""


def centred(x: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """Returns the mean over `axes`, `x` less the mean, and the variance.

    The variance is computed from the centred values, so a large mean cannot swamp it.
    """
    mean = compose.reduce(x, "mean", axes)
    deviation = x - mean
    return mean, deviation, compose.reduce(deviation * deviation, "mean", axes)


def group_moments(x: Value, groups: int) -> tuple[Value, Value]:
    """Returns the mean and variance of each channel's group, by image. `x` is channels-first."""
    require(x.rank >= 2, "its input needs a batch axis and a channel axis")
    batch, channels = x.shape[:2]
    require(groups > 0 and channels % groups == 0, f"{channels} channels make no {groups} groups")

    def pooled(statistic: Value) -> Value:
        members = compose.reshape(statistic, (batch, groups, channels // groups))
        shared = compose.expand(compose.reduce(members, "mean", [2]), members.shape)
        return compose.reshape(shared, statistic.shape)

    mean, _, variance = centred(x, range(2, x.rank))
    if groups == channels:
        return mean, variance
    group_mean = pooled(mean)
    offset = mean - group_mean
    return group_mean, pooled(variance + offset * offset)


def inverse_deviation(variance: Value, epsilon: float) -> Value:
    return power(variance + epsilon, -0.5)


def layer_norm(x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """Returns `x` with mean 0 and variance 1 over `axes`, its mean, and its inverse deviation."""
    mean, deviation, variance = centred(x, axes)
    inverse = inverse_deviation(variance, epsilon)
    return deviation * inverse, mean, inverse


@rounds_once
def log_softmax(x: Value, axes: Sequence[int]) -> Value:
    shifted = x - compose.reduce(x, "max", axes)
    # A peak's term, 1, stays out of the sum, where it would round away the terms far below it.
    is_peak = elementwise("equal", shifted, 0)
    others = compose.reduce(where(is_peak, 0, elementwise("exp", shifted)), "sum", axes)
    peaks = compose.reduce(compose.cast(is_peak, x.dtype), "sum", axes)
    return shifted - elementwise("log1p", others + (peaks - 1))


@rounds_once
def log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    """Computes log(sum(exp(x))) without overflow. The axes stay, with size 1."""
    peak = compose.reduce(x, "max", axes)
    peak = where(elementwise("abs", peak) < float("inf"), peak, 0)
    return elementwise("log", compose.reduce(elementwise("exp", x - peak), "sum", axes)) + peak


@rounds_once
def local_response(
    x: Value, before: int, after: int, *, bias: float, alpha: float, beta: float
) -> Value:
    """Computes x / (bias + alpha * s) ** beta along the last axis.

    s is the sum of the squares from `before` channels below a cell to `after` channels above it.
    """
    require(x.rank > 0, "it does not take scalars")
    require(min(before, after) >= 0, "its window cannot be empty")
    channels = x.shape[-1]
    before, after = min(before, channels), min(after, channels)
    squares = _window_sums(pad_axis(x * x, -1, before, after), before + after + 1)
    return x * power(squares * alpha + bias, -beta)


def _window_sums(x: Value, size: int) -> Value:
    """The sum of each `size` neighbours along the last axis.

    A wide window is made of two of half the size, so the nodes grow with its logarithm.
    """
    count = x.shape[-1] - size + 1
    if size <= NARROW_WINDOW:
        terms = [(x, start) for start in range(size)]
    else:
        half = _window_sums(x, size // 2)
        terms = [(half, 0), (half, size // 2), *[(x, size - 1)] * (size % 2)]
    return add_all(compose.sliced(term, {-1: slice(n, n + count)}) for term, n in terms)
