"""The nodes that turn a file's array into a model's input: colours, scaling, type and layout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tilert.dtypes import FLOAT32, FLOAT64, DType, kind
from tilert.graph.core import Value, constant_like, elementwise
from tilert.lowering import compose
from tilert.lowering.quantisation import quantise
from tilert.model.base import Port
from tilert.region import Sizes

Statistic = tuple[float, ...] | Literal["auto"]
"""A mean or a deviation: one number, one for each channel, or "auto" to measure the input."""

LUMA = (0.299, 0.587, 0.114)
"""The shares of red, green and blue in grey, by ITU-R BT.601."""


@dataclass(frozen=True)
class Preprocessing:
    """The steps for one input. Files with equal ones can share a Session."""

    dtype: DType
    shape: Sizes | None
    """The sizes of the arrays that these steps take. `dtype` is their type."""
    statistics: tuple[Statistic, Statistic] | None = None
    """The mean and the deviation to scale by."""
    channel_axis: int = -1
    """The axis along which statistics with a number for each channel lie."""
    layout: str = ""
    """For an image, the axes that the model takes, such as "nchw". For an array it is empty."""
    channels: int = 0
    """For an image, the number of channels that the model takes."""
    finite_only: bool = False
    """Whether "auto" statistics leave out NaN and infinities."""

    @property
    def drops_alpha(self) -> bool:
        had = self.shape[-1] if self.layout and self.shape else None
        return had in (2, 4) and had != self.channels

    @property
    def measures_floats(self) -> bool:
        """Whether it takes the mean or the deviation of values that may not be finite."""
        return kind(self.dtype) == "f" and "auto" in (self.statistics or ())

    def apply(self, x: Value, port: Port) -> Value:
        working = FLOAT64 if FLOAT64 in (self.dtype, port.dtype) else FLOAT32
        x = compose.cast(_recoloured(x, self.channels) if self.layout else x, working)
        if self.statistics:
            x = self._scaled(x, *self.statistics)
            if kind(port.dtype) != "f":
                x = quantise(x, port.scale, port.zero_point, port.dtype)
        elif port.dtype == np.int8:
            x = x - 128
        x = compose.convert(x, port.dtype)
        if not self.layout:
            return x
        sizes = dict(zip("nhwc", (1, *x.shape), strict=True))
        x = compose.move_axis(x, -1, 0) if "ch" in self.layout else x
        return compose.reshape(x, [sizes[axis] for axis in self.layout])

    def _scaled(self, x: Value, mean: Statistic, std: Statistic) -> Value:
        def given(numbers: tuple[float, ...]) -> Value:
            trailing = [1] * (x.rank - 1 - self.channel_axis % max(1, x.rank))
            return constant_like(x, np.reshape(numbers, (-1, *trailing) if numbers[1:] else ()))

        average = _finite_mean(x) if self.finite_only else _mean
        centre = average(x) if mean == "auto" else given(mean)
        if std != "auto":
            return (x - centre) / given(std)
        centred = x - average(x)
        spread = elementwise("sqrt", average(centred * centred))
        return (x - centre) / compose.clip(spread, np.finfo(x.dtype).tiny)  # a blank image gives 0


def _mean(values: Value) -> Value:
    return compose.reduce(values, "mean", None)


def _finite_mean(x: Value) -> Callable[[Value], Value]:
    """A function that averages a tensor over the cells in which `x` is finite."""

    def mean_with_zeros(values: Value | float) -> Value:
        is_finite = elementwise("less", elementwise("abs", x), np.inf)
        return _mean(elementwise("where", is_finite, values, constant_like(x, 0)))

    share = compose.clip(mean_with_zeros(1), np.finfo(x.dtype).tiny)
    return lambda values: mean_with_zeros(values) / share


def _recoloured(pixels: Value, channels: int) -> Value:
    """Drops alpha, and converts between grey and colour."""
    if pixels.shape[-1] == channels:
        return pixels
    x = compose.sliced(pixels, {-1: slice(3 if pixels.shape[-1] >= 3 else 1)})
    if x.shape[-1] <= channels:
        return compose.expand(x, (*x.shape[:-1], channels))
    planes = compose.split_evenly(compose.cast(x, FLOAT32), 3, -1)
    red, green, blue = (plane * share for plane, share in zip(planes, LUMA, strict=True))
    grey = red + green + blue
    return grey if kind(pixels.dtype) == "f" else elementwise("round", grey)
