"""The nodes that turn a source into a model's input: channels, scaling, type and layout."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import isnan, prod

import numpy as np

from tilert.dtypes import BOOL, FLOAT32, FLOAT64, DType, finite_range, kind
from tilert.graph.core import Value, constant_like, elementwise
from tilert.lowering import compose
from tilert.lowering.functions import where
from tilert.lowering.quantisation import quantise
from tilert.model.base import Port
from tilert.prediction.arrangement import Arrangement
from tilert.prediction.options import Statistic
from tilert.region import Sizes

LUMA = (0.299, 0.587, 0.114)
"""The shares of red, green and blue in grey, by ITU-R BT.601."""
PERCENTILES, MASK = "percentiles", "mask"
"""The extras of a source, which are further inputs of the graph. The first is (2, channels): each
channel's lower percentile, and the distance to its upper one. The second is the file's mask."""

Extras = Mapping[str, Value]


@dataclass(frozen=True)
class Preprocessing:
    """The steps for one input. Sources with equal ones can share a Session."""

    arrangement: Arrangement
    dtype: DType
    shape: Sizes | None
    """The sizes of the arrays that these steps take. `dtype` is their type."""
    channel_axis: int = -1
    """The axis along which numbers that differ for each channel lie."""
    channels: tuple[int, ...] | None = None
    """The channels to keep, if not all."""
    colours: int = 0
    """For a picture, the number of channels that the model takes."""
    statistics: tuple[Statistic, Statistic] | None = None
    """The mean and the deviation to scale by."""
    extras: tuple[Port, ...] = ()
    nodata: str | None = None
    """The value that marks missing cells. It is kept as text, since NaN does not equal itself."""
    shifts: bool = False
    """Whether pixels become int8 by losing 128."""
    finite_only: bool = False
    """Whether "auto" statistics leave out NaN and infinities."""

    @property
    def has_alpha(self) -> bool:
        """Whether it is a picture with alpha, which the model does not take."""
        had = self.shape[self.channel_axis] if self.colours and self.shape else None
        return had in (2, 4) and had != self.colours

    @property
    def is_nan_missing(self) -> bool:
        return self.nodata is not None and isnan(float(self.nodata))

    def apply(self, x: Value, extras: Extras, port: Port) -> Value:
        """The model's input. Any planes lie along one axis, which comes first."""
        source, x = x, self._chosen_channels(x)
        x = self._recoloured(x) if self.colours else x
        if self.statistics or self.shifts or self.is_nan_missing:
            x = compose.cast(x, FLOAT64 if FLOAT64 in (self.dtype, port.dtype) else FLOAT32)
            x = x - 128 if self.shifts else self._scaled(x, source, extras)
            if self.statistics and kind(port.dtype) != "f":
                x = quantise(x, port.scale, port.zero_point, port.dtype)
        x = x if x.dtype == port.dtype and kind(x.dtype) != "f" else compose.convert(x, port.dtype)
        return x if self.arrangement.is_by_position else self.stacked(x, self.arrangement.model)

    def stacked(self, x: Value, layout: str) -> Value:
        """A tensor with the source's axes, in a model's `layout`. Planes become a first axis."""
        axes, _, planes, is_by_position = self.arrangement
        planes = "b" * ("b" in axes) if is_by_position else planes
        x = in_order(x, axes, planes + (rest := layout.replace("b", "")))
        count = prod(x.shape[: len(planes)])
        return compose.reshape(
            x, [count] * bool(planes or rest != layout) + [*x.shape[len(planes) :]]
        )

    def alpha(self, x: Value) -> Value:
        """The last channel, from 0 to 1."""
        alpha = compose.cast(compose.sliced(x, {self.channel_axis: slice(-1, None)}), FLOAT32)
        return alpha / finite_range(x.dtype)[1] if kind(x.dtype) in "iu" else alpha

    def missing_pixels(self, x: Value, extras: Extras) -> Value:
        """The pixels that the mask hides, or in which some channel is NaN or all are nodata."""
        missing = self._missing_cells(x, extras, by_pixel=True)
        assert missing is not None
        return missing

    def _missing_cells(self, x: Value, extras: Extras, *, by_pixel: bool) -> Value | None:
        axes, missing = self.arrangement.axes, None
        if self.nodata is not None:
            x = self._chosen_channels(x)
            is_nan = self.is_nan_missing
            missing = _is_nan(x) if is_nan else elementwise("equal", x, float(self.nodata))
            if by_pixel and "c" in axes:
                planes = compose.split_evenly(missing, x.shape[axes.index("c")], axes.index("c"))
                missing = planes[0]
                for plane in planes[1:]:
                    missing = elementwise("or" if is_nan else "and", missing, plane)
        if MASK in extras:
            hidden = in_order(elementwise("not", compose.cast(extras[MASK], BOOL)), "yx", axes)
            missing = hidden if missing is None else elementwise("or", missing, hidden)
        return missing

    def _chosen_channels(self, x: Value) -> Value:
        if not (channels := self.channels):
            return x
        is_run = channels == tuple(range(channels[0], channels[-1] + 1))
        spans = [(channels[0], channels[-1] + 1)] if is_run else [(n, n + 1) for n in channels]
        parts = [compose.sliced(x, {self.channel_axis: slice(*span)}) for span in spans]
        return compose.concat(parts, self.channel_axis)

    def _scaled(self, x: Value, source: Value, extras: Extras) -> Value:
        """Where NaN marks missing cells, they become 0, which is where the mean goes."""
        trailing = [1] * (x.rank - 1 - self.channel_axis % max(1, x.rank))

        def given(numbers: tuple[float, ...]) -> Value:
            return constant_like(x, np.reshape(numbers, (-1, *trailing) if numbers[1:] else ()))

        def is_counted() -> Value:
            is_finite = elementwise("less", elementwise("abs", x), np.inf)
            is_recoloured = x.shape != self._chosen_channels(source).shape
            if (missing := self._missing_cells(source, extras, by_pixel=is_recoloured)) is None:
                return is_finite
            return elementwise("and", is_finite, elementwise("not", missing))

        if PERCENTILES in extras:
            ends = compose.unstack(compose.cast(extras[PERCENTILES], x.dtype), 0)
            low, span = (compose.reshape(end, (-1, *trailing)) for end in ends)
            x = (x - low) / span
        mean, std = self.statistics or ((0.0,), (1.0,))
        has_gaps = self.finite_only or self.nodata is not None or MASK in extras
        average = _mean_where(x, is_counted) if has_gaps and "auto" in (mean, std) else _mean
        centre = average(x) if mean == "auto" else given(mean)
        if std == "auto":
            centred = x - average(x)
            spread = elementwise("sqrt", average(centred * centred))
            # The least divisor makes a blank image 0, and not NaN.
            y = (x - centre) / compose.clip(spread, np.finfo(x.dtype).tiny)
        else:
            y = (x - centre) / given(std)
        return where(_is_nan(x), constant_like(y, 0), y) if self.is_nan_missing else y

    def _recoloured(self, pixels: Value) -> Value:
        """Drops alpha, and converts between grey and colour."""
        axis, had = self.channel_axis, pixels.shape[self.channel_axis]
        if had == self.colours:
            return pixels
        x = compose.sliced(pixels, {axis: slice(3 if had >= 3 else 1)})
        if x.shape[axis] <= self.colours:
            shape = list(x.shape)
            shape[axis] = self.colours
            return compose.expand(x, shape)
        planes = compose.split_evenly(compose.cast(x, FLOAT32), 3, axis)
        red, green, blue = (plane * share for plane, share in zip(planes, LUMA, strict=True))
        grey = red + green + blue
        return grey if kind(pixels.dtype) == "f" else elementwise("round", grey)


def in_order(x: Value, axes: str, wanted: str) -> Value:
    """A tensor with other `axes`. Those that only one side has are of size 1."""
    sizes = dict(zip(axes, x.shape, strict=True))
    shared = [letter for letter in axes if letter in wanted]
    order = [shared.index(letter) for letter in wanted if letter in shared]
    if order != sorted(order):
        x = compose.transpose(compose.reshape(x, [sizes[letter] for letter in shared]), order)
    return compose.reshape(x, [sizes.get(letter, 1) for letter in wanted])


def _is_nan(x: Value) -> Value:
    return elementwise("not", elementwise("equal", x, x))


def _mean(values: Value) -> Value:
    return compose.reduce(values, "mean", None)


def _mean_where(x: Value, is_counted: Callable[[], Value]) -> Callable[[Value], Value]:
    """A function that averages a tensor like `x` over some cells. Each use has its own condition,
    so that none is stored."""

    def mean_with_zeros(values: Value | float) -> Value:
        return _mean(elementwise("where", is_counted(), values, constant_like(x, 0)))

    share = compose.clip(mean_with_zeros(1), np.finfo(x.dtype).tiny)
    return lambda values: mean_with_zeros(values) / share
