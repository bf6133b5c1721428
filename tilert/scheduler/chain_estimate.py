"""Weighs every way to cut a chain at once, while the chain grows backward from its last node.

Arrays here have an axis for the tile counts of each axis of the output, and one more for the
length of a step. Each quantity is that of one typical tile.
"""

from collections.abc import Hashable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tilert.ops.base import TensorSpec
from tilert.scheduler import cost
from tilert.scheduler.bounds import (
    Bounds,
    Interval,
    axis_following,
    input_bounds,
    rounded_to_grain,
    union,
)
from tilert.scheduler.chain import NodeInfo, Strips
from tilert.scheduler.grid import GridAxis, grid_axes
from tilert.scheduler.node_cuts import MAX_TILES_PER_WORKER, finest_temporaries
from tilert.scheduler.plan import SPAN_BYTES, TABLE_COPIES

STEPS = (1, 2, 4, 8, 16, 32, 64, 256, 1024, 4096, 16384)
"""In grains. Images want the first few, and sound the last."""
MAX_CHOICES = 4000
MAX_STRIPS = 1 << 14
MAX_TILES = 1 << 22
LONG_TILE_SECONDS = 0.5
LONG_TILE_PENALTY = 0.02
"""For each doubling beyond that: progress should show, and a lost tile should cost little."""
MIN_ROLLING_GRAINS = 7
LINE_CELLS = 16
"""A row of fewer cells takes as long as one of this many."""


class ChainCut(NamedTuple):
    strips: Strips
    seconds: float
    """For the whole stage."""
    tile_seconds: float


class _Demand(NamedTuple):
    box: Bounds
    oldest: int
    newest: int
    """Along the rolling axis, the rows that are needed for one more row of the output."""


class ChainEstimate:
    def __init__(
        self, root: NodeInfo, workers: int, budget: cost.Budget, max_elements: int | None
    ) -> None:
        self._workers, self._budget = max(workers, 1), budget
        axes = grid_axes(root.out, root.grains)
        self._axis = _rolling_axis(axes)
        grain, extent = axes[self._axis].grain, axes[self._axis].extent
        steps = [n * grain for n in STEPS if n * grain < extent]
        self._counts = _counts(axes, self._workers, MAX_CHOICES // (len(steps) + 1))
        *counts, self._step = np.ix_(*self._counts, [*steps, extent])
        self._tiles = prod(counts)
        self._root = [
            Interval(
                axis,
                *np.reshape([*zip(*map(ruler.typical, options), strict=True)], (2, *count.shape)),
            )
            for axis, (ruler, options, count) in enumerate(
                zip(axes, self._counts, counts, strict=True)
            )
        ]
        self._steps = -(-self._root[self._axis].size // self._step)
        positions = self._steps * counts[self._axis]
        self._table_bytes = TABLE_COPIES * SPAN_BYTES * positions / self._workers
        """A worker's share, for each tensor of each call that rolls."""
        self._middle = extent // 2 // grain * grain
        elements = prod(interval.size for interval in self._root)
        self._allowed = (self._tiles <= MAX_TILES) & (elements <= (max_elements or np.inf))
        self._wanted: dict[Hashable, _Demand] = {}
        self._stored: dict[Hashable, Any] = {}
        """The seconds spent reading each tensor, for as long as it stays outside the chain."""
        self._seconds: Any = 0.0
        self._scratch_traffic: Any = 0.0
        self._working_set: Any = 0.0
        self._buffers: Any = 0.0
        self._temporaries: Any = 0.0

    def add(
        self, tensor: Hashable, info: NodeInfo, sources: Sequence[Hashable], price: float = 0
    ) -> None:
        """Adds the node that makes `tensor`, the last one first. `price` is for that one."""
        out, is_root = info.out, not self._wanted
        wanted = self._wanted.pop(tensor, None) or _Demand(
            self._root, self._middle, self._middle + 1
        )
        box = self._root if is_root else rounded_to_grain(wanted.box, info.grains, out.shape)
        axis = axis_following(box, self._axis)
        volume, calls = self._volume(box, repeated=axis is None), self._steps
        front = 0
        if axis is not None:
            grain, rows = info.grains[axis] or out.shape[axis], np.maximum(box[axis].size, 1)
            calls = np.minimum(calls, -(-rows // grain))
            front = min(-(-wanted.newest // grain) * grain, out.shape[axis])
        nbytes = volume * out.dtype.itemsize
        row = np.maximum(box[-1].size, 1) if box else 1
        idle_lanes = min(LINE_CELLS, out.shape[-1]) / np.minimum(row, LINE_CELLS) if box else 1
        arithmetic = volume * idle_lanes * info.element_seconds
        self._seconds = self._seconds + arithmetic + calls * info.speed.call_seconds

        if is_root:
            self._seconds = self._seconds + _stored_bytes(box, out) * price
        else:
            self._stored.pop(tensor)
            held = nbytes / calls
            if axis is not None:
                carry = max(0, front - wanted.oldest - grain) * (calls > 1)
                advance = -(-rows // calls)
                held = (
                    np.minimum(advance + carry * np.where(carry > advance, 2, 1), rows)
                    * nbytes
                    / rows
                )
                self._scratch_traffic = self._scratch_traffic + 2 * nbytes * np.minimum(
                    carry / advance, 1
                )
            self._buffers = self._buffers + held
            self._working_set = self._working_set + np.minimum(held, 2 * nbytes / calls)
            self._scratch_traffic = self._scratch_traffic + 2 * nbytes

        moved = nbytes / calls
        self._buffers = self._buffers + self._table_bytes * (1 if is_root else 3)  # two to slide
        for source, footprint, spec in zip(sources, info.footprints, info.specs[1:], strict=True):
            read = input_bounds(footprint, box, spec.shape)
            oldest = newest = 0
            if (along := axis_following(read, self._axis)) is not None and (
                follow := footprint[along]
            ):
                oldest, newest = follow.interval(
                    max(front - grain, 0), max(front, 1), spec.shape[along]
                )
            read_bytes = self._volume(read) * spec.dtype.itemsize
            moved = moved + (read_bytes if along is None else read_bytes / calls)
            if along is None:  # read anew by every call, as weights are
                self._working_set = self._working_set + read_bytes
                self._scratch_traffic = self._scratch_traffic + read_bytes * (calls - 1)
                if axis is None:  # as a global pool, whose whole work every step would repeat
                    is_cheap = (calls == 1) | (read_bytes <= self._budget.own_cache)
                    self._allowed = self._allowed & is_cheap
            else:
                self._buffers = self._buffers + self._table_bytes
            self._want(source, spec, _Demand(read, oldest, newest))
        self._temporaries = np.maximum(self._temporaries, _temporaries(info, moved))

    def price(self, tensor: Hashable, spec: TensorSpec, price: float) -> None:
        """Sets what a byte of one of the chain's inputs costs."""
        box = self._wanted[tensor].box
        self._stored[tensor] = _stored_bytes(box, spec) * price

    def best(self) -> ChainCut | None:
        """None if no cut fits in a worker's memory."""
        price = self._budget.scratch_price(self._working_set, self._workers)
        tile = self._seconds + self._scratch_traffic * price + sum(self._stored.values())
        seconds = cost.stage_seconds(tile, self._tiles, self._workers)
        # Or each worker would rather make a large tensor for itself than share one.
        seconds = seconds + np.maximum(self._buffers - cost.FRESH_BYTES, 0) * cost.FRESH_MEMORY
        seconds = seconds * (
            1 + LONG_TILE_PENALTY * np.log2(np.maximum(tile / LONG_TILE_SECONDS, 1))
        )
        fits = self._allowed & (self._buffers + self._temporaries <= self._budget.worker)
        seconds = np.where(fits, seconds, np.inf)
        *at, step = index = np.unravel_index(seconds.argmin(), seconds.shape)
        if seconds[index] == np.inf:
            return None
        grid = tuple(options[n] for options, n in zip(self._counts, at, strict=True))
        rolls = np.broadcast_to(self._steps, seconds.shape)[index] > 1
        strips = Strips(grid, self._axis, int(self._step.flat[step]) if rolls else 0)
        return ChainCut(
            strips, float(seconds[index]), float(np.broadcast_to(tile, seconds.shape)[index])
        )

    def _want(self, tensor: Hashable, spec: TensorSpec, new: _Demand) -> None:
        if old := self._wanted.get(tensor):
            box = union(old.box, new.box, spec.shape)
            new = _Demand(box, min(old.oldest, new.oldest), max(old.newest, new.newest))
        self._wanted[tensor] = new

    def _volume(self, box: Bounds, *, repeated: bool = False) -> Any:
        """A tensor that does not roll is computed again at every step."""
        return prod(
            (interval.size for interval in box), start=self._steps * 1.0 if repeated else 1.0
        )


def _stored_bytes(box: Bounds, spec: TensorSpec) -> Any:
    """What moving a box of a dense tensor amounts to: each separate stretch takes starting on."""
    stretch: Any = spec.dtype.itemsize
    is_unbroken: Any = True
    for interval, extent in zip(reversed(box), reversed(spec.shape), strict=True):
        stretch = stretch * np.where(is_unbroken, np.maximum(interval.size, 1), 1)
        is_unbroken = is_unbroken & (interval.size == extent)
    nbytes = prod((interval.size for interval in box), start=float(spec.dtype.itemsize))
    return nbytes * (1 + cost.PARTIAL_ROW_BYTES / stretch)


def _temporaries(info: NodeInfo, moved_bytes: Any) -> Any:
    """Taken to be in proportion to the bytes of a call's tiles."""
    if info.launch:
        return info.launch.workspace
    ratio = info.temporaries(list(info.specs)) / sum(spec.nbytes for spec in info.specs)
    return np.maximum(ratio * moved_bytes, finest_temporaries(info))


def _rolling_axis(axes: list[GridAxis]) -> int:
    """The outermost that is not much shorter than the longest, or than a picture's side."""
    longest = max(ruler.most for ruler in axes[:-1] or axes)
    if longest < MIN_ROLLING_GRAINS:
        longest = max(ruler.most for ruler in axes)
    return next(axis for axis, ruler in enumerate(axes) if 4 * ruler.most >= longest)


def _counts(axes: list[GridAxis], workers: int, most_choices: int) -> list[list[int]]:
    """For each axis, the numbers of tiles worth trying."""
    tried = {1, 2, 3, 4, 6, *(workers * n for n in range(1, MAX_TILES_PER_WORKER // 2))}
    tried |= {n for n in range(1, workers) if workers % n == 0} | {
        8 << n for n in range(MAX_STRIPS.bit_length())
    }
    options = [sorted({min(count, ruler.most, MAX_STRIPS) for count in tried}) for ruler in axes]
    while prod(map(len, options)) > most_choices and len(longest := max(options, key=len)) > 1:
        gaps = [after / before for before, after in zip(longest, longest[2:], strict=False)]
        del longest[1 + gaps.index(min(gaps)) if gaps else 1]  # the one that is least missed
    return options
