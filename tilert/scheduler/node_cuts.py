"""Chooses along which axes, and how finely, a lone node's output is cut."""

from collections.abc import Callable
from math import prod
from operator import attrgetter
from typing import NamedTuple

from tilert.ops.base import TensorSpec, replace_at
from tilert.region import Shape, box_shape
from tilert.scheduler import cost
from tilert.scheduler.chain import NodeInfo
from tilert.scheduler.grid import grid_axes
from tilert.scheduler.memo import memoised

MAX_TILE_SECONDS = 0.05
"""Tiles are cut down to this time, so that progress shows and a timeout is noticed."""
MAX_TEMPORARY_BYTES = 8 << 20
"""The bytes that a NumPy kernel should allocate for a tile. They then stay in the shared cache."""
LEAST_SLACK = 1.125
"""A tile may allocate this many times what a single cell does. Where a wide window makes even one
cell costly, cutting further would save little."""
MAX_TILES_PER_WORKER = 8
"""More tiles for each worker than this do not even out their loads any better."""
HELPFUL_SHARE = 0.8
"""A cut helps if it brings a tile's measure below this share of what it was."""


class NodeCut(NamedTuple):
    """A count of tiles along each axis, and the figures of the largest of those tiles."""

    grid: Shape
    elements: int
    seconds: float
    temporary_bytes: int

    @property
    def total_seconds(self) -> float:
        return self.seconds * prod(self.grid)


@memoised
def uncut(info: NodeInfo) -> NodeCut:
    """The figures of a node that is computed as one tile."""
    return _CutSearch(info).estimate((1,) * info.out.rank)


@memoised
def finest_temporaries(info: NodeInfo) -> int:
    """The fewest bytes that a node's kernel allocates, however finely it is cut."""
    search = _CutSearch(info)
    return search.estimate(tuple(axis.max_tiles for axis in search.axes)).temporary_bytes


@memoised
def choose_cut(info: NodeInfo, workers: int, max_elements: int | None, max_bytes: float) -> NodeCut:
    """Cuts ever finer, each time along the axis that adds the least work, and keeps the best.

    `max_elements` caps the output of a tile, and `max_bytes` what its kernel allocates.
    """
    search, best = _CutSearch(info), uncut(info)
    if info.op.sequential:  # Each tile reads all weights at every step, so there are few.
        return search.estimate(tuple(min(max(workers, 1), axis.max_tiles) for axis in search.axes))
    best = search.within(best, attrgetter("elements"), max_elements, hard=True)
    if not info.launch:
        best = search.within(best, attrgetter("temporary_bytes"), MAX_TEMPORARY_BYTES, hard=False)
        if best.temporary_bytes > max_bytes:
            reachable = max(max_bytes, LEAST_SLACK * finest_temporaries(info))
            best = search.within(best, attrgetter("temporary_bytes"), reachable, hard=True)
    best = search.within(best, attrgetter("seconds"), MAX_TILE_SECONDS, hard=False)
    return search.balanced(best, workers) if workers > 1 else best


class _CutSearch:
    """A greedy search over the grids of one node."""

    def __init__(self, info: NodeInfo) -> None:
        self._info = info
        self.axes = grid_axes(info.out, info.alignments)

    def within(
        self, best: NodeCut, measure: Callable[[NodeCut], float], limit: float | None, hard: bool
    ) -> NodeCut:
        """Cuts until a tile's measure is within `limit`; if not `hard`, only while it helps."""
        while limit is not None and measure(best) > limit:
            finer = self._finer(best.grid, 2)
            helpful = [cut for cut in finer if measure(cut) < HELPFUL_SHARE * measure(best)]
            if not helpful and not (hard and finer):
                break
            best = min(helpful or finer, key=attrgetter("total_seconds"))
        return best

    def balanced(self, start: NodeCut, workers: int) -> NodeCut:
        """Cuts further to share the node out: by the prime factors of `workers`, then by twos."""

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
                break  # Even if finer cuts were shared out perfectly, they would be slower.
        return best

    def estimate(self, grid: Shape) -> NodeCut:
        """Where the tensors lie hardly changes which cut is best, so all bytes have one price."""
        info = self._info
        box = tuple([axis.typical(count) for axis, count in zip(self.axes, grid, strict=True)])
        inputs = zip(info.footprints, info.specs[1:], strict=True)
        regions = box, *[footprint.region(box, spec.shape) for footprint, spec in inputs]
        tiles, traffic = [], 0.0
        for spec, region in zip(info.specs, regions, strict=True):
            tiles.append(TensorSpec(box_shape(region), spec.dtype))
            traffic += cost.traffic_bytes(tiles[-1].shape, spec)
        seconds = info.compute_seconds(tiles[0].size, tiles[0].shape) + traffic * cost.SHARED_CACHE
        return NodeCut(grid, tiles[0].size, float(seconds), info.temporaries(tiles))

    def _finer(self, grid: Shape, factor: int) -> list[NodeCut]:
        """For each axis that can be cut further, the grid with `factor` times as many there."""
        return [
            self.estimate(replace_at(grid, number, min(count * factor, axis.max_tiles)))
            for number, (count, axis) in enumerate(zip(grid, self.axes, strict=True))
            if count < axis.max_tiles
        ]


def _prime_factors(number: int) -> list[int]:
    """The prime factors of a number, the largest first."""
    factors, factor = [], 2
    while number > 1:
        if number % factor:
            factor += 1
        else:
            factors.append(factor)
            number //= factor
    return factors[::-1]
