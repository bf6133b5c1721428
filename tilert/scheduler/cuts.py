"""Chooses along which axes, and how finely, a node's output is cut."""

from functools import lru_cache
from math import lcm, prod
from typing import NamedTuple

import numpy as np

from tilert.ops.base import WHOLE, Op, TensorSpec, replace_at
from tilert.ops.footprint import Footprint
from tilert.region import Array, Shape, ceil_div
from tilert.scheduler import cost
from tilert.scheduler.plan import ALIGNMENT, Boxes, Cut, Span

MAX_TILE_SECONDS = 0.05
"""So that progress shows, a timeout is noticed, and a lost tile costs little."""
MAX_TEMPORARY_BYTES = 8 << 20
"""What a NumPy kernel may allocate for a tile: within the shared cache, and no fresh pages."""
MAX_TILES_PER_WORKER = 8
"""Finer cuts than this balance no better."""
PARTIAL_ROW_BYTES = 2 * ALIGNMENT
"""What it costs, in bytes moved, to start on a row that is cut short: prefetching begins anew."""


class Work(NamedTuple):
    """All that the cut of a node depends on."""

    op: Op
    specs: tuple[TensorSpec, ...]
    """The output's, then the inputs'."""
    native: bool


class Tiling(NamedTuple):
    grid: Shape
    boxes: tuple[Boxes, ...]
    tile_seconds: float
    temporary_bytes: int


class _Candidate(NamedTuple):
    grid: Shape
    elements: int
    """Of the largest tile, like the rest."""
    seconds: float
    temporary_bytes: int

    @property
    def total_seconds(self) -> float:
        return self.seconds * prod(self.grid)


@lru_cache(maxsize=1024)
def serial_seconds(work: Work) -> float:
    return _Search(work).estimate((1,) * work.specs[0].rank).seconds


@lru_cache(maxsize=1024)
def choose_tiling(work: Work, workers: int, max_elements: int | None) -> Tiling:
    """Cuts ever finer, each time along the axis that adds the least work, and keeps the best."""
    search = _Search(work)
    best = search.estimate((1,) * work.specs[0].rank)
    for measure, limit in (
        ("elements", max_elements),
        ("temporary_bytes", MAX_TEMPORARY_BYTES),
        ("seconds", MAX_TILE_SECONDS),
    ):
        best = search.within(best, measure, limit, hard=measure == "elements")
    if workers > 1:
        best = search.balanced(best, workers)
    return Tiling(best.grid, search.boxes(best.grid), best.seconds, best.temporary_bytes)


class _Search:
    def __init__(self, work: Work) -> None:
        self._work = work
        out = self._out = work.specs[0]
        grains = zip(work.op.grain(*work.specs), out.shape, strict=True)
        self._grains = [size if grain == WHOLE else grain for grain, size in grains]
        self._most = [ceil_div(n, g) for n, g in zip(out.shape, self._grains, strict=True)]
        self._footprints = (Footprint.aligned(out.rank), *work.op.footprint(*work.specs))
        self._flops = work.op.flops(*work.specs)

    def within(
        self, start: _Candidate, measure: str, limit: float | None, hard: bool
    ) -> _Candidate:
        """Cuts until a measure of the tile is within `limit`, or no cut helps any more."""
        best = start
        while limit is not None and (excess := getattr(best, measure)) > limit:
            finer = self._finer(best.grid, 2)
            helpful = [c for c in finer if getattr(c, measure) < 0.8 * excess]
            if not helpful and not (hard and finer):
                break
            best = min(helpful or finer, key=lambda c: c.total_seconds)
        return best

    def balanced(self, start: _Candidate, workers: int) -> _Candidate:
        """Multiplies the tiles by the prime factors of `workers`, then by twos."""
        seen, current = [start], start
        factors = iter(_prime_factors(workers))
        while prod(current.grid) < MAX_TILES_PER_WORKER * workers:
            if not (finer := self._finer(current.grid, next(factors, 2))):
                break
            seen += finer
            goal = max(prod(candidate.grid) for candidate in finer)
            current = min(finer, key=lambda c: cost.stage_seconds(c.seconds, prod(c.grid), goal))
            if current.total_seconds > 4 * start.total_seconds * workers:
                break
        return min(seen, key=lambda c: cost.stage_seconds(c.seconds, prod(c.grid), workers))

    def estimate(self, grid: Shape) -> _Candidate:
        """Measures a tile of the largest size, in the middle, where no edge clips its footprint."""
        box = []
        for axis, (count, extent) in enumerate(zip(grid, self._out.shape, strict=True)):
            unit = self._unit(axis, count)
            size = min(extent, ceil_div(ceil_div(extent, unit), count) * unit)
            start = (extent - size) // 2 // unit * unit
            box.append((start, start + size))
        tiles, partial_rows = [], 0
        for spec, footprint in zip(self._work.specs, self._footprints, strict=True):
            shape = tuple([high - low for low, high in footprint.region(tuple(box), spec.shape)])
            tiles.append(TensorSpec(shape, spec.dtype))
            partial_rows += _separate_runs(shape, spec.shape)
        native = self._work.native
        seconds = cost.tile_seconds(cost.NATIVE if native else cost.NUMPY, self._flops, tiles)
        seconds += partial_rows * PARTIAL_ROW_BYTES / cost.BYTES_PER_SECOND
        temporaries = 0 if native else self._work.op.temporaries(*tiles)
        return _Candidate(grid, tiles[0].size, seconds, temporaries)

    def boxes(self, grid: Shape) -> tuple[Boxes, ...]:
        edges = {axis: self._edges(axis, count) for axis, count in enumerate(grid) if count > 1}
        tensors = zip(self._work.specs, self._footprints, strict=True)
        return tuple(_boxes(spec, footprint, self._out, edges) for spec, footprint in tensors)

    def _finer(self, grid: Shape, factor: int) -> list[_Candidate]:
        return [
            self.estimate(replace_at(grid, axis, min(count * factor, most)))
            for axis, (count, most) in enumerate(zip(grid, self._most, strict=True))
            if count < most
        ]

    def _unit(self, axis: int, count: int) -> int:
        """The grain; on the last axis whole cache lines if they fit, so that tiles share none."""
        grain = self._grains[axis]
        if axis == self._out.rank - 1:
            lines = lcm(grain, ALIGNMENT // self._out.dtype.itemsize)
            if lines * count <= self._out.shape[axis]:
                return lines
        return grain

    def _edges(self, axis: int, count: int) -> Array:
        """The larger tiles come first, so that the smaller ones fill the gaps at the end."""
        extent, unit = self._out.shape[axis], self._unit(axis, count)
        size, larger = divmod(ceil_div(extent, unit), count)
        tiles = np.arange(count + 1)
        return np.minimum((tiles * size + np.minimum(tiles, larger)) * unit, extent)


def _boxes(
    spec: TensorSpec, footprint: Footprint, out: TensorSpec, edges: dict[int, Array]
) -> Boxes:
    fixed, cuts = [], []
    for axis, (follow, extent) in enumerate(zip(footprint, spec.shape, strict=True)):
        if follow is None or follow.axis not in edges:
            low, high = (
                follow.interval(0, out.shape[follow.axis], extent) if follow else (0, extent)
            )
            fixed.append(Span(low, high - low, low))
            continue
        lows, highs = follow.intervals(edges[follow.axis][:-1], edges[follow.axis][1:], extent)
        spans = np.empty((len(edges[follow.axis]) - 1, len(Span._fields)), np.int64)
        spans[:, 0], spans[:, 1], spans[:, 2] = lows, highs - lows, lows
        fixed.append(Span(0, 0, 0))
        cuts.append(Cut(axis, follow.axis, spans))
    return Boxes(tuple(fixed), tuple(cuts))


def _separate_runs(tile: Shape, whole: Shape) -> int:
    """How many separate stretches of a dense tensor's memory a tile takes up."""
    for axis in reversed(range(len(tile))):
        if tile[axis] != whole[axis]:
            return prod(tile[:axis])
    return 0


def _prime_factors(number: int) -> list[int]:
    """The largest first."""
    factors, factor = [], 2
    while number > 1:
        if number % factor:
            factor += 1
        else:
            factors.append(factor)
            number //= factor
    return factors[::-1]
