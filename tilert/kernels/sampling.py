"""Says which input cells make each output cell, along one axis of a resized or padded tensor."""

from dataclasses import dataclass
from math import ceil
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np

from tilert.region import Array

Border: TypeAlias = Literal["edge", "reflect", "symmetric", "wrap"]
Rounding: TypeAlias = Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]


class Taps(NamedTuple):
    """The input cells that each output reads. An output is their weighted sum, taken in order."""

    cells: Array
    """Indices into the input, all within it, as int64 of shape (outputs, taps)."""
    weights: Array | None
    """A float64 weight for each of `cells`. None if each output is a copy of its one cell."""


@dataclass(frozen=True)
class Sampler:
    """A rule that makes an axis of `size` output cells from one of `extent` input cells."""

    copies: ClassVar[bool] = True
    """Whether each output is a copy of one input cell, so that the taps have no weights."""

    extent: int
    size: int

    @property
    def width(self) -> int:
        """How many input cells each output reads."""
        return 1

    def taps(self, positions: Array) -> Taps:
        """The taps of the outputs at `positions`."""
        raise NotImplementedError

    def reach(self, start: Any, stop: Any) -> tuple[Any, Any]:
        """An interval of the input that holds the taps of outputs `start` to `stop`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Extension(Sampler):
    """Pads an axis with its own cells, as `numpy.pad` does. The input starts at output `before`.

    With an input of a b c, `before` of 2 and `size` of 7, the borders give:

        edge         a a a b c c c
        reflect      c b a b c b a
        symmetric    b a a b c c b
        wrap         b c a b c a b
    """

    before: int
    border: Border

    def taps(self, positions: Array) -> Taps:
        return Taps(self._cell(positions)[:, None], None)

    def reach(self, start: Any, stop: Any) -> tuple[Any, Any]:
        if self.border == "wrap":
            return self._lowest(start, stop), self._highest(start, stop) + 1
        # A mirrored border walks backwards. A rolling buffer needs intervals that only advance, so
        # this one starts low enough for all later outputs, and stops late enough for all earlier.
        return self._lowest(start, self.size), self._highest(0, stop) + 1

    @property
    def _period(self) -> int:
        """The number of outputs after which a mirrored or wrapped border repeats."""
        periods = {"reflect": 2 * self.extent - 2, "symmetric": 2 * self.extent}
        return max(1, periods.get(self.border, self.extent))

    def _cell(self, position: Any) -> Any:
        """The input cell that the output at `position` copies."""
        if self.border == "edge":
            return _clip(position - self.before, self.extent)
        phase = (position - self.before) % self._period
        if self.border == "wrap":
            return phase
        return np.minimum(phase, self._period - (self.border == "symmetric") - phase)

    def _includes(self, cell: int, start: Any, stop: Any) -> Any:
        """Whether any of the outputs `start` to `stop` copies `cell`, which is an end cell.

        With an "edge" border it answers False, because the first and last outputs decide there.
        """
        distance = (cell + self.before - start) % self._period
        return self.border != "edge" and distance < stop - start

    def _lowest(self, start: Any, stop: Any) -> Any:
        ends = np.minimum(self._cell(start), self._cell(stop - 1))
        return np.where(self._includes(0, start, stop), 0, ends)

    def _highest(self, start: Any, stop: Any) -> Any:
        ends = np.maximum(self._cell(start), self._cell(stop - 1))
        return np.where(self._includes(self.extent - 1, start, stop), self.extent - 1, ends)


class Line(NamedTuple):
    """Maps output cell i to the coordinate (slope * i + offset) / divisor in the input.

    All three are whole numbers, so a coordinate that should be whole, or halfway between two cells,
    is exactly so.
    """

    slope: float
    offset: float
    divisor: float

    def at(self, position: Any) -> Any:
        return (self.slope * position + self.offset) / self.divisor


@dataclass(frozen=True)
class _Resizing(Sampler):
    """A sampler that reads consecutive cells around each output's coordinate.

    A tap beyond the input reads the input's nearest end.
    """

    line: Line

    def reach(self, start: Any, stop: Any) -> tuple[Any, Any]:
        low, high = (start, stop - 1) if self.line.slope >= 0 else (stop - 1, start)
        last = self._first_tap(high) + self.width - 1
        return _clip(self._first_tap(low), self.extent), _clip(last, self.extent) + 1

    def _first_tap(self, position: Any) -> Any:
        """The first cell that the output at `position` reads, which may lie beyond the input."""
        raise NotImplementedError


@dataclass(frozen=True)
class Nearest(_Resizing):
    """Resizes by copying the cell that each output's coordinate rounds to."""

    rounding: Rounding

    def taps(self, positions: Array) -> Taps:
        return Taps(_clip(self._first_tap(positions), self.extent)[:, None], None)

    def _first_tap(self, position: Any) -> Any:
        coordinate = self.line.at(position)
        shift = 0.5 if self.rounding.startswith("round") else 0
        if self.rounding in ("floor", "round_prefer_ceil"):
            return np.floor(coordinate + shift)
        return np.ceil(coordinate - shift)


@dataclass(frozen=True)
class Interpolation(_Resizing):
    """Weighs the cells around a coordinate by their distance from it. The weights add up to 1."""

    copies: ClassVar[bool] = False

    cubic: float | None = None
    """The parameter `a` of Keys's cubic filter, or None for linear interpolation."""
    stretch: float = 1
    """The factor by which the filter is widened, to prevent aliasing when shrinking."""
    inside_only: bool = False
    """Whether taps beyond the input weigh nothing."""

    @property
    def radius(self) -> float:
        """The distance, in input cells, from which on the filter gives no weight."""
        return self.stretch * (1 if self.cubic is None else 2)

    @property
    def width(self) -> int:
        return ceil(2 * self.radius)

    def taps(self, positions: Array) -> Taps:
        wanted = self._first_tap(positions)[:, None] + np.arange(self.width)
        cells = _clip(wanted, self.extent)
        weights = self._filter(np.abs(wanted - self.line.at(positions)[:, None]) / self.stretch)
        if self.inside_only:
            weights *= wanted == cells
        # Unlike `sum`, `cumsum` adds in the same order for any shape.
        total = np.cumsum(weights, axis=1)[:, -1:]
        return Taps(cells, weights / total)

    def _first_tap(self, position: Any) -> Any:
        return np.floor(self.line.at(position) - self.radius) + 1

    def _filter(self, distance: Array) -> Array:
        if self.cubic is None:
            return np.where(distance < 1, 1 - distance, 0)
        near = ((self.cubic + 2) * distance - (self.cubic + 3)) * distance * distance + 1
        far = self.cubic * (distance - 1) * (distance - 2) * (distance - 2)
        return np.where(distance < 1, near, np.where(distance < 2, far, 0))


def _clip(cell: Any, extent: int) -> Any:
    return np.minimum(np.maximum(cell, 0), extent - 1).astype(np.int64)
