"""Chooses along which axes, and how finely, a lone node's output is cut."""

from collections.abc import Callable
from math import prod
from operator import attrgetter
from typing import NamedTuple

from tilert.ops.base import TensorSpec, replace_at
from tilert.region import Shape
from tilert.scheduler import cost
from tilert.scheduler.chain import NodeInfo
from tilert.scheduler.grid import grid_axes
from tilert.scheduler.memo import memoised

MAX_TILE_SECONDS = 0.05
"""So that progress shows, a timeout is noticed, and a lost tile costs little."""
MAX_TEMPORARY_BYTES = 8 << 20
"""What a NumPy kernel should allocate for a tile: within the shared cache, and no fresh pages."""
LEAST_SLACK = 1.125
"""A tile may take this many times what a single cell does: a wide window is not worth more cuts."""
MAX_TILES_PER_WORKER = 8
"""Finer cuts than this balance no better."""


class NodeCut(NamedTuple):
    grid: Shape
    elements: int
    """Of the largest tile, like the rest."""
    seconds: float
    temporary_bytes: int

    @property
    def total_seconds(self) -> float:
        return self.seconds * prod(self.grid)


@memoised
def uncut(info: NodeInfo) -> NodeCut:
    return _CutSearch(info).estimate((1,) * info.out.rank)


@memoised
def finest_temporaries(info: NodeInfo) -> int:
    """The least private memory that its kernel can do with."""
    search = _CutSearch(info)
    return search.estimate(tuple(ruler.most for ruler in search.rulers)).temporary_bytes


@memoised
def choose_cut(info: NodeInfo, workers: int, max_elements: int | None, max_bytes: float) -> NodeCut:
    """Cuts ever finer, each time along the axis that adds the least work, and keeps the best."""
    search, best = _CutSearch(info), uncut(info)
    best = search.within(best, attrgetter("elements"), max_elements, hard=True)
    if not info.launch:
        best = search.within(best, attrgetter("temporary_bytes"), MAX_TEMPORARY_BYTES, hard=False)
        if best.temporary_bytes > max_bytes:
            reachable = max(max_bytes, LEAST_SLACK * finest_temporaries(info))
            best = search.within(best, attrgetter("temporary_bytes"), reachable, hard=True)
    best = search.within(best, attrgetter("seconds"), MAX_TILE_SECONDS, hard=False)
    return search.balanced(best, workers) if workers > 1 else best


class _CutSearch:
    def __init__(self, info: NodeInfo) -> None:
        self._info = info
        self.rulers = grid_axes(info.out, info.grains)

    def within(
        self,
        best: NodeCut,
        measure: Callable[[NodeCut], float],
        limit: float | None,
        hard: bool,
    ) -> NodeCut:
        """Cuts until a tile's measure is within `limit`; if not `hard`, only while it helps."""
        while limit is not None and measure(best) > limit:
            finer = self._finer(best.grid, 2)
            helpful = [candidate for candidate in finer if measure(candidate) < 0.8 * measure(best)]
            if not helpful and not (hard and finer):
                break
            best = min(helpful or finer, key=attrgetter("total_seconds"))
        return best

    def balanced(self, start: NodeCut, workers: int) -> NodeCut:
        """Multiplies the tiles by the prime factors of `workers`, then by twos."""

        def on(count: int) -> Callable[[NodeCut], float]:
            return lambda c: cost.stage_seconds(c.seconds, prod(c.grid), count)

        best = current = start
        factors = iter(_prime_factors(workers))
        while prod(current.grid) < MAX_TILES_PER_WORKER * workers:
            if not (finer := self._finer(current.grid, next(factors, 2))):
                break
            best = min(best, *finer, key=on(workers))
            current = min(finer, key=on(max(2, *(prod(candidate.grid) for candidate in finer))))
            if current.total_seconds / workers > on(workers)(best):
                break  # finer cuts only add work
        return best

    def estimate(self, grid: Shape) -> NodeCut:
        info = self._info
        box = tuple([ruler.typical(count) for ruler, count in zip(self.rulers, grid, strict=True)])
        regions = [
            x.region(box, s.shape) for x, s in zip(info.footprints, info.specs[1:], strict=True)
        ]
        tiles, seconds = [], info.speed.call_seconds
        for spec, region in zip(info.specs, (box, *regions), strict=True):
            tile = TensorSpec(tuple([high - low for low, high in region]), spec.dtype)
            tiles.append(tile)
            starts = _separate_runs(tile.shape, spec.shape) * cost.PARTIAL_ROW_BYTES
            seconds += (tile.nbytes + starts) * cost.SHARED_CACHE
        seconds += tiles[0].size * info.element_seconds
        return NodeCut(grid, tiles[0].size, seconds, info.temporaries(tiles))

    def _finer(self, grid: Shape, factor: int) -> list[NodeCut]:
        return [
            self.estimate(replace_at(grid, axis, min(count * factor, ruler.most)))
            for axis, (count, ruler) in enumerate(zip(grid, self.rulers, strict=True))
            if count < ruler.most
        ]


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
