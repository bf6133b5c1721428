"""Resizing by interpolation. Coordinates are exact fractions, so that ties fall as defined."""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from math import ceil, floor, gcd, lcm
from typing import cast, get_args

import numpy as np

from tilert.dtypes import FLOAT32, FLOAT64, extremes, kind, working_type
from tilert.graph.core import Value, elementwise
from tilert.kernels.sampling import Interpolation, Line, Nearest, Rounding, Sampler
from tilert.lowering import compose
from tilert.lowering.padding import pad
from tilert.ops.base import common_type, replace_at, require
from tilert.ops.resampling import Resample
from tilert.sizes import as_size, holds_sizes

HALF = Fraction(1, 2)
UNCROPPED = (Fraction(0), Fraction(1))

_MAX_TERM = 2**63
"""No numerator or denominator exceeds this, so that products of a few stay within float64."""

_CHOICES = {
    "mode": ("nearest", "linear", "cubic"),
    "rounding": get_args(Rounding),
    "coordinates": (
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "tf_half_pixel_for_nn",
        "align_corners",
        "asymmetric",
    ),
}


@dataclass(frozen=True)
class Method:
    """How to resize, in the words of ONNX's Resize.

    TensorFlow's nearest neighbour is "asymmetric" with "floor"; with half-pixel centres,
    "half_pixel" with "round_prefer_ceil"; with aligned corners, "align_corners" with the same.
    """

    mode: str = "nearest"
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_floor"
    cubic: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            given = getattr(self, name)
            require(given in choices, f'{name} must be one of {", ".join(choices)}, not "{given}"')

    def line(self, extent: int, size: int, outputs: int, inputs: int) -> Line:
        """Returns the outputs' coordinates, for the scale `outputs` / `inputs`."""
        match self.coordinates:
            case "align_corners":
                return _line(extent - 1, 0, max(1, size - 1))
            case "half_pixel_symmetric":
                return _line(2 * inputs, (extent - 1) * outputs - (size - 1) * inputs, 2 * outputs)
            case "tf_half_pixel_for_nn":
                return _line(2 * inputs, inputs, 2 * outputs)
            case "pytorch_half_pixel" if size <= 1:
                return _line(inputs, 0, outputs)
            case "half_pixel" | "pytorch_half_pixel":
                return _line(2 * inputs, inputs - outputs, 2 * outputs)
        return _line(inputs, 0, outputs)

    def sampler(self, extent: int, size: int, outputs: int, inputs: int, line: Line) -> Sampler:
        """Returns the sampler that makes `size` cells of `extent`, at the coordinates of `line`."""
        if self.mode == "nearest":
            return Nearest(extent, size, line, cast(Rounding, self.rounding))
        cubic = self.cubic if self.mode == "cubic" else None
        stretch = inputs / outputs if self.antialias and inputs > outputs else 1.0
        return Interpolation(extent, size, line, cubic, stretch, self.exclude_outside)


def _line(*terms: int) -> Line:
    """Returns a Line in its lowest terms. One with free sizes keeps them, and is as exact."""
    return Line(*terms) if holds_sizes(terms) else Line(*(float(n // gcd(*terms)) for n in terms))


def fraction(number: float) -> Fraction:
    """Returns the simple fraction that a float32 stands for: 7/10 for 0.699999988."""
    require(abs(number) < _MAX_TERM, f"{number} is neither a scale nor a coordinate")
    exact = Fraction(number).limit_denominator(_MAX_TERM)
    near = (exact.limit_denominator(1 << bits) for bits in range(0, 24, 2))
    return next((simple for simple in near if float(np.float32(float(simple))) == number), exact)


def resize(
    x: Value,
    sizes: Mapping[int, int],
    method: Method,
    *,
    scales: Mapping[int, Fraction] | None = None,
    crops: Mapping[int, tuple[Fraction, Fraction]] | None = None,
    fill: float = 0,
) -> Value:
    """Gives some axes new sizes. Interpolated integers are rounded, and kept within their type.

    `scales` default to the ratios of the sizes. A crop places the first and the last output, from
    0 to 1 across the input, whatever the method says; outputs beyond the input are `fill`.
    """
    steps: list[Resample] = []
    widths = [(0, 0)] * x.rank
    for axis, (key, size) in zip(compose.axes_of(list(sizes), x.rank), sizes.items(), strict=True):
        extent, size = x.shape[axis], as_size(size)
        require(size == 0 or (size > 0 and extent > 0), f"it cannot make {size} cells of {extent}")
        if size == 0:
            x = compose.sliced(x, {axis: slice(0)})
            continue
        given = (scales or {}).get(key)
        scale = (size, extent) if given is None else (given.numerator, given.denominator)
        if scale[0] == scale[1] and not (crops and crops[key] != UNCROPPED):
            continue
        line = method.line(extent, size, *scale)
        if crops:
            start, end = (edge * (extent - 1) for edge in crops[key])
            first, step = (
                (start, (end - start) / (size - 1)) if size > 1 else ((start + end) / 2, 1)
            )
            inside = _inside(extent, size, first, Fraction(step))
            widths[axis] = (inside.start, size - inside.stop)
            first, size = first + inside.start * step, len(inside)
            divisor = lcm(first.denominator, step.denominator)
            line = _line(int(step * divisor), int(first * divisor), divisor)
        steps.append(Resample(axis, method.sampler(extent, size, *scale, line)))
    return pad(_resample(x, steps), widths, fill=fill)


def _inside(extent: int, size: int, first: Fraction, step: Fraction) -> range:
    """Returns the indices of the outputs whose coordinates lie within the input."""
    if step == 0:
        return range(size if 0 <= first <= extent - 1 else 0)
    low, high = sorted((-first / step, (extent - 1 - first) / step))
    start = min(size, max(0, ceil(low)))
    return range(start, max(start, min(size, floor(high) + 1)))


def _resample(x: Value, steps: list[Resample]) -> Value:
    """Resamples one axis after another. Interpolation is done in floats."""
    dtype = x.dtype
    if not all(step.sampler.copies for step in steps):
        common_type("fiu", x.spec)
        wide = FLOAT32 if dtype.itemsize <= 2 else FLOAT64
        x = compose.cast(x, working_type(dtype) if kind(dtype) == "f" else wide)
    # Work is least if axes shrink first, and if the outer ones, which move whole rows, grow last.
    for step in sorted(steps, key=_pass_order):
        if step.sampler.extent == 1:
            x = compose.expand(x, replace_at(x.shape, step.axis, step.sampler.size))
        else:
            x = x.graph.add(step, x)
    if kind(dtype) != kind(x.dtype):
        low, high = extremes(dtype)
        below = float(high) if float(high) <= high else np.nextafter(float(high), 0)
        x = compose.clip(elementwise("round", x), float(low), below)
    return compose.cast(x, dtype)


def _pass_order(step: Resample) -> tuple[bool, int]:
    grows = step.sampler.size > step.sampler.extent
    return grows, -step.axis if grows else step.axis
