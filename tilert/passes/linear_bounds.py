"""Bounds the cells of an index tensor by a linear function of their positions, without making it.

Exporters write a slice assignment as a scatter over a grid of ranges, and framing or nearest
resizing as a gather. The bounds show which part of the data a part of the indices can reach:

    indices                         slopes      low    high
    4 + arange(100)                 (1,)        4      4       exact: a slice
    floor(arange(100) / 3)          (1/3,)      -1     0       within a cell of a line
    80 * arange(9)[:, None] + taps  (80, 1)     0      0       for taps = arange(200)
"""

from fractions import Fraction
from math import ceil, floor, prod
from typing import NamedTuple, TypeAlias

import numpy as np

from tilert.dtypes import FLOAT32, FLOAT64
from tilert.graph.core import Value
from tilert.graph.patterns import function_of
from tilert.graph.size_tensors import SizeTensor
from tilert.ops.base import replace_at
from tilert.ops.indexing import Range
from tilert.ops.movers import Concat, Expand, Reshape, Slice, Transpose
from tilert.region import Array, Shape, dense_strides
from tilert.sizes import cell_range, length

MAX_VISITS = 64
"""The most operators that are followed for one tensor."""
MAX_READ = 1 << 24
"""The most cells of a constant that are read to find its bounds."""
_WHOLE_STEPS = ("", "add", "subtract", "negative", "multiply", "cast", "where")
"""The elementwise functions that an exact search follows. "" stands for all other operators."""
Real: TypeAlias = Fraction | int


class LinearBounds(NamedTuple):
    """Each cell, less the sum of slope times position over all axes, is from `low` to `high`."""

    slopes: tuple[Real, ...]
    """An axis of size 1 has slope 0."""
    low: Real
    high: Real
    least: Real
    greatest: Real
    """The range of the cells themselves."""

    @property
    def is_exact(self) -> bool:
        return self.low == self.high

    def along(self, axis: int, shape: Shape) -> "LinearBounds":
        """Looser bounds, with a slope on one axis only."""
        low, high = _swing(replace_at(self.slopes, axis, 0), shape)
        slopes = replace_at((0,) * len(shape), axis, self.slopes[axis])
        return self._replace(slopes=slopes, low=self.low + low, high=self.high + high)

    def times(self, factor: Real) -> "LinearBounds":
        low, high = sorted([self.low * factor, self.high * factor])
        least, greatest = sorted([self.least * factor, self.greatest * factor])
        return LinearBounds(tuple(x * factor for x in self.slopes), low, high, least, greatest)

    def plus(self, other: "LinearBounds") -> "LinearBounds":
        slopes = tuple(a + b for a, b in zip(self.slopes, other.slopes, strict=True))
        return LinearBounds(slopes, *(a + b for a, b in zip(self[1:], other[1:], strict=True)))

    def widened(self, down: Real, up: Real) -> "LinearBounds":
        _, low, high, least, greatest = self
        return LinearBounds(self.slopes, low - down, high + up, least - down, greatest + up)


def linear_bounds(x: Value, *, exact: bool = False) -> LinearBounds | None:
    """None if `x` depends on an input, or is made in some way that is not followed here.

    If `exact`, only steps in whole numbers are followed. Those pin no free size, as fractions do.
    """
    return _Search(exact).bounds(x) if x.spec.size else None


class _Search:
    """Follows a tensor back to the ranges and constants that it is made of."""

    def __init__(self, exact: bool) -> None:
        self._exact, self._visits = exact, 0

    def bounds(self, x: Value) -> LinearBounds | None:
        self._visits += 1
        if self._visits > MAX_VISITS or not (x.dtype.kind in "iu" or x.dtype in (FLOAT32, FLOAT64)):
            return None
        if self._exact and (x.dtype.kind == "f" or function_of(x) not in _WHOLE_STEPS):
            return None
        if self._exact and isinstance(x.constant, SizeTensor):
            first, *others = x.constant.words
            return None if others else LinearBounds((0,) * x.rank, first, first, first, first)
        found = self._derived(x) if x.op and x.spec.size > 1 else None
        if x.constant and x.spec.size <= MAX_READ and not (found and found.is_exact):
            found = _fitted(x.constant.array())
            return _in_whole_numbers(found) if self._exact else found
        return found and _in_type(found, x)

    def _derived(self, x: Value) -> LinearBounds | None:
        source = x.inputs[0] if x.inputs else x
        match x.op:
            case Range(size):
                start, step = (self._number(y) for y in x.inputs)
                if start is None or step is None:
                    return None
                return LinearBounds((1,), 0, 0, 0, size - 1).times(step).widened(-start, start)
            case Expand():
                return self._broadcast(source, x.shape)
            case Transpose(order):
                found = self.bounds(source)
                return found and found._replace(slopes=tuple(found.slopes[a] for a in order))
            case Slice(ranges):
                return self._sliced(source, ranges)
            case Reshape() as op:
                if self._exact and any(len(merged) > 1 for merged, _ in op.runs(source.shape)):
                    return None
                found = self.bounds(source)
                return found and _reshaped(found, op, source.shape)
        return self._elementwise(function_of(x), x) if function_of(x) else None

    def _number(self, x: Value) -> Real | None:
        found = self.bounds(x)
        return found.least if found and found.least == found.greatest else None

    def _broadcast(self, x: Value, shape: Shape) -> LinearBounds | None:
        found = self.bounds(x)
        return found and found._replace(slopes=(0,) * (len(shape) - x.rank) + found.slopes)

    def _sliced(self, x: Value, ranges: tuple[range, ...]) -> LinearBounds | None:
        if isinstance(x.op, Concat):
            axis, cells = x.op.axis, ranges[x.op.axis]
            for part in x.inputs:
                if all(0 <= cell < part.shape[axis] for cell in (cells[0], cells[-1])):
                    return self._sliced(part, replace_at(ranges, axis, cells))
                cells = cell_range(cells.start - part.shape[axis], length(cells), cells.step)
        if (found := self.bounds(x)) is None:
            return None
        axes = list(zip(found.slopes, ranges, strict=True))
        offset = sum(slope * cells[0] for slope, cells in axes)
        slopes = tuple(slope * cells.step if length(cells) > 1 else 0 for slope, cells in axes)
        return found._replace(slopes=slopes, low=found.low + offset, high=found.high + offset)

    def _elementwise(self, function: str, x: Value) -> LinearBounds | None:
        if function == "where":
            chosen = self._is_true(x.inputs[0])
            return None if chosen is None else self._broadcast(x.inputs[2 - chosen], x.shape)
        operands = [found for y in x.inputs if (found := self._broadcast(y, x.shape))]
        if len(operands) < len(x.inputs):
            return None
        if function == "multiply":
            operands.sort(key=lambda found: found.least == found.greatest)
        a, *others = operands
        match function, [b.least for b in others if b.least == b.greatest]:
            case "add", _:
                return a.plus(others[0])
            case "subtract", _:
                return a.plus(others[0].times(-1))
            case "negative", _:
                return a.times(-1)
            case "multiply", [factor]:
                return a.times(factor)
            case "divide", [divisor] if divisor:
                return a.times(1 / Fraction(divisor))
            case "floor_divide", [divisor] if divisor:
                return _rounded(a.times(1 / Fraction(divisor)), 1, 0)
            case (("mod" | "fmod"), [divisor]) if divisor > 0 and a.least >= 0:
                return LinearBounds((0,) * x.rank, 0, divisor, 0, divisor)
            case "cast", _ if x.dtype.kind == "f" or x.inputs[0].dtype.kind != "f":
                return a
            case (("cast" | "floor" | "ceil" | "round"), _):
                return _rounded(a, 1, 1)
            case "maximum", [low]:
                return _clipped(a, low, max(a.greatest, low))
            case "minimum", [high]:
                return _clipped(a, min(a.least, high), high)
            case "clip", [low, high] if low <= high:
                return _clipped(a, low, high)
        return None

    def _is_true(self, condition: Value) -> bool | None:
        """Decides a comparison that is the same for all cells, as `indices < 0` often is."""
        if function_of(condition) != "less":
            return None
        a, b = map(self.bounds, condition.inputs)
        is_decided = a and b and (a.greatest < b.least or a.least >= b.greatest)
        return a.greatest < b.least if a and b and is_decided else None


def _swing(slopes: tuple[Real, ...], shape: Shape) -> tuple[Real, Real]:
    """The least and the greatest sum of slope times position."""
    ends = [slope * (size - 1) for slope, size in zip(slopes, shape, strict=True)]
    return sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends)


def _in_type(found: LinearBounds, x: Value) -> LinearBounds | None:
    """Allows for the rounding of floats. None if the cells might not fit in their type."""
    low, high = _swing(found.slopes, x.shape)
    least, greatest = max(found.least, found.low + low), min(found.greatest, found.high + high)
    largest = max(-least, greatest)
    if x.dtype.kind != "f":
        limits, least, greatest = np.iinfo(x.dtype), ceil(least), floor(greatest)
        fits = limits.min <= least and greatest <= limits.max
        return found._replace(least=least, greatest=greatest) if fits else None
    # Rounding never takes a cell past a whole number that the type holds exactly.
    error = largest * Fraction(float(np.finfo(x.dtype).eps))
    found = found._replace(least=least, greatest=greatest).widened(error, error)
    least, greatest = max(found.least, floor(least)), min(found.greatest, ceil(greatest))
    return found._replace(least=least, greatest=greatest) if error <= 2 else None


def _rounded(a: LinearBounds, down: int, up: int) -> LinearBounds:
    return a.widened(down, up)._replace(least=floor(a.least), greatest=ceil(a.greatest))


def _clipped(a: LinearBounds, low: Real, high: Real) -> LinearBounds:
    least, greatest = (min(max(end, low), high) for end in (a.least, a.greatest))
    moved = a.widened(max(a.greatest - high, 0), max(low - a.least, 0))
    return moved._replace(least=least, greatest=greatest)


def _reshaped(found: LinearBounds, op: Reshape, source: Shape) -> LinearBounds:
    """Each run of axes is read as one, whose slope is that of its first axis, spread evenly."""
    slopes, rest = list[Real]([0] * len(op.shape)), list(found.slopes)
    for sources, targets in op.runs(source):
        slope, inner = rest[sources[0]], prod(source[axis] for axis in sources[1:])
        slope = Fraction(slope) / inner if sources[1:] else slope
        for axis, stride in zip(
            sources, dense_strides(tuple(source[a] for a in sources)), strict=True
        ):
            rest[axis] -= slope * stride
        for axis, stride in zip(
            targets, dense_strides(tuple(op.shape[a] for a in targets)), strict=True
        ):
            slopes[axis] = slope * stride
    low, high = _swing(tuple(rest), source)
    return found._replace(slopes=tuple(slopes), low=found.low + low, high=found.high + high)


def _in_whole_numbers(found: LinearBounds | None) -> LinearBounds | None:
    if found is None or not found.is_exact or any(x.denominator > 1 for x in found.slopes):
        return None
    return LinearBounds(tuple(map(int, found.slopes)), *map(int, found[1:]))


def _fitted(cells: Array) -> LinearBounds | None:
    """The bounds of an array, around the slopes from its first cell to the end of each axis."""
    least, greatest = cells.min().item(), cells.max().item()
    if not max(abs(least), abs(greatest)) < 2**40:
        return None
    first, rest, slopes = Fraction(cells.flat[0].item()), cells.astype(FLOAT64), list[Real]()
    for axis, size in enumerate(cells.shape):
        last = cells[replace_at((0,) * cells.ndim, axis, -1)].item()
        slopes.append((Fraction(last) - first) / max(size - 1, 1))
        rest -= np.arange(size).reshape(-1, *[1] * (cells.ndim - 1 - axis)) * float(slopes[-1])
    is_whole = cells.dtype.kind != "f" and all(slope.denominator == 1 for slope in slopes)
    error = 0 if is_whole or least == greatest else Fraction(1, 16)
    low, high = Fraction(rest.min().item()) - error, Fraction(rest.max().item()) + error
    return LinearBounds(tuple(slopes), low, high, Fraction(least), Fraction(greatest))
