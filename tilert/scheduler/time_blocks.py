"""Divides a long sequential operator into blocks of time, each of which is a stage.

A block's first input is the last row that the block before it wrote. So its tiles are as pure as
any: they can be counted for progress, and run again after a crash. Within a block, a tile advances
in steps, between which a run can be interrupted. With 10 rows, steps of 2 and three blocks:

    stage    steps                  the state comes from
    0        rows 0-1               the operator's first input
    1        rows 2-3, rows 4-5     rows 1 and 3 of the output
    2        rows 6-7, rows 8-9     rows 5 and 7
"""

from collections.abc import Sequence
from itertools import pairwise, zip_longest
from math import prod

import numpy as np

from tilert.ops.base import replace_at
from tilert.region import Array, Shape, ceil_div
from tilert.scheduler.chain import NodeInfo
from tilert.scheduler.plan import SPAN_BYTES, Boxes, CutAxis, Job, Span

STEP_SECONDS = 0.05
"""The estimated time of a step. A timeout or Ctrl-C waits about this long."""
NUMPY_ROW_SECONDS = 200e-6
"""The time that NumPy's calls take for one row, whatever its size."""
MAX_BLOCKS = 64
"""The most stages of one operator, so that a longer sequence takes no longer to plan."""


class TimeBlocks:
    """The steps and blocks of one sequential node, whose uncut tiles take `seconds` each."""

    def __init__(
        self, info: NodeInfo, grid: Shape, seconds: float, max_elements: int | None
    ) -> None:
        self._info, (self._rows, *row) = info, info.out.shape
        self._row_seconds = seconds / self._rows + (0 if info.launch else NUMPY_ROW_SECONDS)
        allowed = max_elements // ceil_div(prod(row), prod(grid)) if max_elements else self._rows
        self._step = max(min(int(STEP_SECONDS / self._row_seconds), allowed), 1)
        self._steps = ceil_div(self._rows, self._step)
        self.count = min(self._steps, MAX_BLOCKS)
        self.table_bytes = 2 * SPAN_BYTES * self._steps

    def jobs(self, whole: Job) -> list[Job]:
        """The job of each block, given the one that computes all rows at once."""
        if self.count == 1:
            return [whole]
        starts = np.arange(self._steps) * self._step
        rows = _spans(starts, np.minimum(self._rows - starts, self._step))
        previous = _spans(starts - 1, np.ones_like(starts))
        edges = [0, *np.linspace(1, self._steps, self.count).astype(int).tolist()]
        return [self._job(whole, rows[a:b], previous[a:b]) for a, b in pairwise(edges)]

    def _job(self, whole: Job, rows: Array, previous: Array) -> Job:
        (call,) = whole.calls
        (out, state, *others), places = call.boxes, call.places
        if rows[0, 0]:
            state, places = _along_time(out, previous), replace_at(places, 1, places[0])
        follows = (footprint[0] for footprint in self._info.footprints[1:])
        others = [_along_time(x, rows) if f else x for x, f in zip(others, follows, strict=True)]
        call = call._replace(places=places, boxes=(_along_time(out, rows), state, *others))
        return Job((call,), whole.grid, self._row_seconds * int(rows[:, 1].sum()), 0, len(rows))


def in_stages(jobs: Sequence[Sequence[Job]]) -> list[tuple[Job, ...]]:
    """The stages for the blocks of jobs that may run side by side, as a layer's two directions."""
    return [tuple(filter(None, stage)) for stage in zip_longest(*jobs)]


def _spans(starts: Array, sizes: Array) -> Array:
    return np.stack([starts, sizes, starts], 1).astype(np.int64)


def _along_time(boxes: Boxes, spans: Array) -> Boxes:
    cuts = CutAxis(0, 0, spans), *boxes.cuts
    return boxes._replace(fixed=replace_at(boxes.fixed, 0, Span(0, 0, 0)), cuts=cuts)
