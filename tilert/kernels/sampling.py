"""Where the cells along one axis of a resized or extended tensor come from."""

from dataclasses import dataclass
from math import ceil
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np

from tilert.region import Array

Border: TypeAlias = Literal["edge", "reflect", "symmetric", "wrap"]
Rounding: TypeAlias = Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]


class Taps(NamedTuple):
    """Each output is the sum of its cells times their weights, in order."""

    cells: Array
    """int64, (positions, taps), all within the input."""
    weights: Array | None
    """float64, of the same shape. None where each output is a copy of its one cell."""


@dataclass(frozen=True)
class Sampler:
    """Makes `size` cells out of `extent`."""

    copies: ClassVar[bool] = True
    """Whether its taps have no weights."""

    extent: int
    size: int

    @property
    def width(self) -> int:
        """The taps of each output."""
        return 1

    def taps(self, positions: Array) -> Taps:
        raise NotImplementedError

    def reach(self, start: Any, stop: Any) -> tuple[Any, Any]:
        """An interval of the input that holds the taps of outputs `start` to `stop`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Extension(Sampler):
    """The input, from output `before` on, continued on both sides as `numpy.pad` does."""

    before: int
    border: Border

    def taps(self, positions: Array) -> Taps:
        return Taps(self._cell(positions)[:, None], None)

    def reach(self, start: Any, stop: Any) -> tuple[Any, Any]:
        if self.border == "wrap":
            return self._lowest(start, stop), self._highest(start, stop) + 1
        # A mirrored border walks backwards. Counting it in from the start, and until the end,
        # gives intervals that only advance, as a rolling buffer needs.
        return self._lowest(start, self.size), self._highest(0, stop) + 1

    @property
    def _period(self) -> int:
        periods = {"reflect": 2 * self.extent - 2, "symmetric": 2 * self.extent}
        return max(1, periods.get(self.border, self.extent))

    def _cell(self, position: Any) -> Any:
        if self.border == "edge":
            return _clip(position - self.before, self.extent)
        phase = (position - self.before) % self._period
        if self.border == "wrap":
            return phase
        return np.minimum(phase, self._period - (self.border == "symmetric") - phase)

    def _includes(self, cell: int, start: Any, stop: Any) -> Any:
        """Whether one of the outputs lies a whole number of periods from `cell`."""
        distance = (cell + self.before - start) % self._period
        return self.border != "edge" and distance < stop - start

    def _lowest(self, start: Any, stop: Any) -> Any:
        ends = np.minimum(self._cell(start), self._cell(stop - 1))
        return np.where(self._includes(0, start, stop), 0, ends)

    def _highest(self, start: Any, stop: Any) -> Any:
        ends = np.maximum(self._cell(start), self._cell(stop - 1))
        return np.where(self._includes(self.extent - 1, start, stop), self.extent - 1, ends)


class Line(NamedTuple):
    """Output i stands at (slope * i + offset) / divisor of the input.

    All three are whole numbers, so a coordinate that is whole, or halfway, is exactly so.
    """

    slope: float
    offset: float
    divisor: float

    def at(self, position: Any) -> Any:
        return (self.slope * position + self.offset) / self.divisor


@dataclass(frozen=True)
class _Resizing(Sampler):
    """Its taps are consecutive, and those beyond the input stand for its edge."""

    line: Line

    def reach(self, start: Any, stop: Any) -> tuple[Any, Any]:
        low, high = (start, stop - 1) if self.line.slope >= 0 else (stop - 1, start)
        last = self._first_tap(high) + self.width - 1
        return _clip(self._first_tap(low), self.extent), _clip(last, self.extent) + 1

    def _first_tap(self, position: Any) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class Nearest(_Resizing):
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
    """The parameter `a` of Keys's cubic filter. None is linear."""
    stretch: float = 1
    """How many times wider the filter is made, against aliasing."""
    inside_only: bool = False
    """Whether taps beyond the input weigh nothing."""

    @property
    def radius(self) -> float:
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
        total = np.cumsum(weights, axis=1)[:, -1:]  # unlike `sum`, in one order for any shape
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
