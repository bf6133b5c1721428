"""Estimates a chain's time and memory for every way to cut it, and picks the quickest that fits.

A way to cut is a count of tiles along each axis of the chain's output, and the rows of a step.
Every quantity here is an array with an axis for each of those, and describes one typical tile. So
NumPy weighs thousands of ways at once, and the chain can grow backward a node at a time.

Take two padded 3x3 convolutions on 64x64 pixels of 16 channels (64 bytes a pixel), and the entry
for 2 strips side by side, in steps of 4 rows:

| `add` | the tile needs | calls | what it costs |
|---|---|---|---|
| the second convolution | 64x32 pixels of it | 16 | its arithmetic, and writing 128 KiB |
| the first | 64x33 | 16 | its arithmetic, and a buffer of 4 new and 2 kept rows: 12.4 KiB |
| (the chain's input) | 64x34 | | reading 136 KiB |

The 33rd column is computed in both strips. In return, the tensor in the middle is never stored.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tilert.graph.core import Value
from tilert.region import ceil_div, round_up
from tilert.scheduler import cost
from tilert.scheduler.aliases import likely_view
from tilert.scheduler.bounds import FAR, Bounds, BoundsInference, Interval, axis_following
from tilert.scheduler.chain import NodeInfo, Strips
from tilert.scheduler.grid import GridAxis, grid_axes
from tilert.scheduler.node_cuts import MAX_TILES_PER_WORKER, finest_temporaries
from tilert.scheduler.plan import SPAN_BYTES, TABLE_COPIES
from tilert.scheduler.seams import Seams

STEP_GRAINS = (1, 2, 4, 8, 16, 32, 64, 256, 1024, 4096, 16384)
"""The lengths of a step that are tried, in grains. Images want short ones, sound long ones."""
MAX_CHOICES = 4000
"""The most ways to cut that are weighed. The arrays' size sets the time to plan."""
MAX_STRIPS = 1 << 14
"""The most tiles that are tried along one axis."""
MAX_TILES = 1 << 22
"""The most tiles of one chain."""
LONG_TILE_SECONDS = 0.5
"""A longer tile delays the progress bar, and is much work to lose if its worker dies."""
LONG_TILE_PENALTY = 0.02
"""The share of its time that is added to such a tile's estimate, for each doubling."""
TABLE_PENALTY = 2.0
"""The share that is added for tables as large as a worker's budget. All chains keep their tables
throughout the run, so each should take only a little. The share falls with the square of their
size, so that small tables do not outweigh recomputing."""
MIN_ROLLING_GRAINS = 7
"""If every outer axis has fewer grains than this, the last axis may be the rolling one too."""


class ChainCut(NamedTuple):
    """The best way to cut a chain."""

    strips: Strips
    seconds: float
    """The estimated time of all its tiles, as a stage of their own."""
    tile_seconds: float


class ChainEstimate:
    """Call `add` for each node from the last one backward, and `best` where the chain may start."""

    def __init__(
        self,
        root: Value,
        info: Callable[[Value], NodeInfo],
        price: Callable[[Value], float],
        workers: int,
        budget: cost.Budget,
        max_elements: int | None,
    ) -> None:
        """`price` gives the seconds for a byte of a tensor, should that tensor be stored."""
        self._root, self._info, self._price = root, info, price
        self._workers, self._budget = max(workers, 1), budget
        axes, fine = (grid_axes(root.spec, x) for x in (info(root).alignments, info(root).grains))
        self._axis = _rolling_axis(fine)
        grain, extent = fine[self._axis].grain, fine[self._axis].extent
        steps = [n * grain for n in STEP_GRAINS if n * grain < extent]
        self._counts = _tile_counts(axes, self._workers, MAX_CHOICES // (len(steps) + 1))
        self._step: Any
        *counts, self._step = np.ix_(*self._counts, [*steps, extent])
        self._tiles = prod(counts)
        tile = []
        for axis, (options, count) in enumerate(zip(self._counts, counts, strict=True)):
            ends = np.transpose([axes[axis].typical(option) for option in options])
            tile.append(Interval(axis, *ends.reshape(2, *count.shape)))
        self._bounds = BoundsInference(root, tile)
        self._seams = Seams(root, axes, self._axis)
        aligned = axes[self._axis].grain  # A Write reads back to an edge, so it starts between two.
        middle = min(extent // 2 // aligned * aligned + aligned // 2 // grain * grain, extent - 1)
        self._rows = {root: (middle, middle + 1)}
        """For each pending tensor, the rows that one row in the middle of the output needs."""
        self._steps = ceil_div(tile[self._axis].size, self._step)
        positions = self._steps * counts[self._axis]
        self._table_bytes = TABLE_COPIES * SPAN_BYTES * positions / self._workers
        """A worker's share of one table of spans. Each rolling tensor of each call has one."""
        self._tables = 0
        fits = prod(_sizes(tile)) <= (max_elements or np.inf)
        self._is_allowed = (self._tiles <= MAX_TILES) & fits
        self._reading_seconds: dict[Value, Any] = {}
        """The time to read each of the chain's inputs, until that tensor joins the chain."""
        self._seconds: Any = 0.0
        self._scratch_traffic: Any = 0.0
        """The bytes that a tile moves through scratch."""
        self._working_set: Any = 0.0
        """The bytes that one step touches."""
        self._buffers: Any = 0.0
        """The bytes of all rolling buffers."""
        self._temporaries: Any = 0.0
        """The most bytes that one call allocates."""

    def add(self, value: Value) -> None:
        """Adds the node that makes `value`. All the chain's nodes that read it must be in."""
        info, is_root = self._info(value), value is self._root
        for whole in self._seams.add(value, info):
            self._bounds.pending[value][whole] = Interval(None, 0, value.shape[whole])
        if is_root:
            bounds = self._bounds.pending.pop(value)
        else:
            bounds = self._bounds.visit(value, info.grains, value.shape)
        axis, (oldest, newest) = axis_following(bounds, self._axis), self._rows.pop(value)
        sizes, calls, grain, front = _sizes(bounds), self._steps, 0, 0
        # A tensor that does not roll is computed again at every step.
        cells = prod(sizes, start=self._steps * 1.0 if axis is None else 1.0)
        if axis is not None:
            grain, rows = info.grains[axis] or value.shape[axis], np.maximum(sizes[axis], 1)
            calls = np.minimum(calls, ceil_div(rows, grain))
            front = min(round_up(newest, grain), value.shape[axis])
        if not is_root and likely_view(value):  # Its readers read the buffer of its input.
            del self._reading_seconds[value]
            self._add_inputs(value, bounds, 0, calls, front, grain and max(front - oldest, grain))
            return
        nbytes = cells * value.dtype.itemsize
        self._seconds = self._seconds + info.compute_seconds(cells, sizes, calls)
        if is_root:
            self._seconds = self._seconds + self._traffic_seconds(value, bounds)
        else:
            del self._reading_seconds[value]
            carry = 0 if axis is None else max(0, front - oldest - grain)
            self._add_buffer(nbytes, calls, calls if axis is None else rows, carry)
        # A buffer needs two more tables, for the call that shifts its rows.
        self._tables += 1 if is_root else 3
        step_bytes = self._add_inputs(value, bounds, nbytes / calls, calls, front, grain)
        self._temporaries = np.maximum(self._temporaries, _temporaries(info, step_bytes))

    def best(self) -> ChainCut | None:
        """None if no way to cut the chain so far fits in a worker's memory."""
        price = self._budget.scratch_price(self._working_set, self._workers)
        tile = self._seconds + self._scratch_traffic * price + sum(self._reading_seconds.values())
        seconds = cost.stage_seconds(tile, self._tiles, self._workers)
        # Large buffers pay for fresh memory as a large stored tensor does. Without that, each
        # worker would rather make such a tensor for itself than share one.
        seconds = seconds + np.maximum(self._buffers - cost.FRESH_BYTES, 0) * cost.FRESH_MEMORY
        doublings = np.log2(np.maximum(tile / LONG_TILE_SECONDS, 1))
        tables = self._tables * self._table_bytes
        table_share = tables / self._budget.worker
        penalty = LONG_TILE_PENALTY * doublings + TABLE_PENALTY * table_share**2
        fits = self._is_allowed & (
            self._buffers + tables + self._temporaries <= self._budget.worker
        )
        seconds = np.where(fits, seconds * (1 + penalty), np.inf)
        *at, step = index = np.unravel_index(seconds.argmin(), seconds.shape)
        if seconds[index] == np.inf:
            return None
        grid = tuple(options[n] for options, n in zip(self._counts, at, strict=True))
        steps, tile = (np.broadcast_to(x, seconds.shape)[index] for x in (self._steps, tile))
        strips = Strips(grid, self._axis, int(self._step.flat[step]) if steps > 1 else 0)
        return ChainCut(strips, float(seconds[index]), float(tile))

    def _add_buffer(self, nbytes: Any, calls: Any, rows: Any, carry: Any) -> None:
        """Counts a rolling buffer through which `rows` pass, and that keeps `carry` of them.

        One that keeps more rows than a step adds has room for twice as many, and shifts less often.
        """
        carry, advance = carry * (calls > 1), ceil_div(rows, calls)
        held = np.minimum(advance + carry * np.where(carry > advance, 2, 1), rows) * nbytes / rows
        self._buffers = self._buffers + held
        self._working_set = self._working_set + np.minimum(held, 2 * nbytes / calls)
        shifted = np.minimum(carry / advance, 1)
        self._scratch_traffic = self._scratch_traffic + 2 * nbytes * shifted + 2 * nbytes

    def _add_inputs(
        self, value: Value, out: Bounds, step_bytes: Any, calls: Any, front: int, grain: int
    ) -> Any:
        """Counts what a node reads. Returns `step_bytes`, plus the bytes that one call reads.

        For the row in the middle of the output, the node computes the `grain` rows up to `front`.
        """
        footprints, rolls = self._info(value).footprints, grain > 0
        inputs = [(x, each, x.shape) for x, each in zip(value.inputs, footprints, strict=True)]
        for (x, footprint, _), read in zip(inputs, self._bounds.read(out, inputs), strict=True):
            nbytes, rows = prod(_sizes(read), start=1.0) * x.dtype.itemsize, (0, FAR)
            if (axis := axis_following(read, self._axis)) is not None and (
                follow := footprint[axis]
            ):
                rows = follow.interval(max(front - grain, 0), max(front, 1), x.shape[axis])
                step_bytes = step_bytes + nbytes / calls
                self._tables += 1
            else:  # Every call reads all of it, as with weights.
                step_bytes = step_bytes + nbytes
                self._working_set = self._working_set + nbytes
                self._scratch_traffic = self._scratch_traffic + nbytes * (calls - 1)
                if not rolls:  # Every step would repeat all the work of a global pool, say.
                    is_cheap = (calls == 1) | (nbytes <= self._budget.own_cache)
                    self._is_allowed = self._is_allowed & is_cheap
            oldest, newest = self._rows.get(x, rows)
            self._rows[x] = min(oldest, rows[0]), max(newest, rows[1])
            self._reading_seconds[x] = self._traffic_seconds(x, self._bounds.pending[x])
        return step_bytes

    def _traffic_seconds(self, value: Value, bounds: Bounds) -> Any:
        return cost.traffic_bytes(_sizes(bounds), value.spec) * self._price(value)


def _sizes(bounds: Bounds) -> list[Any]:
    return [interval.size for interval in bounds]


def _temporaries(info: NodeInfo, step_bytes: Any) -> Any:
    """The bytes that a call allocates. NumPy's are taken to be in proportion to its tiles."""
    if info.launch:
        return info.launch.workspace
    ratio = info.temporaries(list(info.specs)) / sum(spec.nbytes for spec in info.specs)
    return np.maximum(ratio * step_bytes, finest_temporaries(info))


def _rolling_axis(axes: Sequence[GridAxis]) -> int:
    """The axis to step along: the outermost that has a quarter of the longest one's grains."""
    longest = max(axis.max_tiles for axis in axes[:-1] or axes)
    if longest < MIN_ROLLING_GRAINS:
        longest = max(axis.max_tiles for axis in axes)
    return next(number for number, axis in enumerate(axes) if 4 * axis.max_tiles >= longest)


def _tile_counts(axes: Sequence[GridAxis], workers: int, most_choices: int) -> list[list[int]]:
    """For each axis, the numbers of tiles worth trying. Their combinations are `most_choices`."""
    tried = {1, 2, 3, 4, 6, *(workers * n for n in range(1, MAX_TILES_PER_WORKER // 2))}
    tried |= {n for n in range(1, workers) if workers % n == 0}
    tried |= {8 << n for n in range(MAX_STRIPS.bit_length())}
    options = [sorted({min(n, axis.max_tiles, MAX_STRIPS) for n in tried}) for axis in axes]
    while prod(map(len, options)) > most_choices and len(longest := max(options, key=len)) > 1:
        # The count whose neighbours are closest together is the one that is least missed.
        gaps = [after / before for before, after in zip(longest, longest[2:], strict=False)]
        del longest[1 + gaps.index(min(gaps)) if gaps else 1]
    return options
