"""Lays a lone node out for all shapes at once. Its tables of spans hold formulas.

An axis of n cells in 3 tiles has the edges 0, ceil(n / 3), ceil(2n / 3) and n. A short axis leaves
some tiles empty, and those are passed over.
"""

from itertools import pairwise

import numpy as np

from tilert.ops.base import WHOLE, TensorSpec
from tilert.ops.footprint import Follow, same
from tilert.region import Array, Shape, ceil_div, round_up
from tilert.scheduler.chain import NodeInfo
from tilert.scheduler.grid import GridAxis
from tilert.scheduler.plan import ALIGNMENT, Boxes, CutAxis, Span
from tilert.scheduler.strips import TiledCall, Tiling
from tilert.sizes import is_free, lcm, maximum, minimum


def lay_out_flexibly(info: NodeInfo, grid: Shape) -> Tiling:
    """As `strips.lay_out_node`, for a node whose specs hold Sizes."""
    out = info.out
    spans = [list(pairwise(_edges(info, axis, count))) for axis, count in enumerate(grid)]

    def boxes(follows: tuple[Follow | None, ...], spec: TensorSpec) -> Boxes:
        fixed, cuts = [], []
        for axis, (follow, extent) in enumerate(zip(follows, spec.shape, strict=True)):
            if follow is None:
                fixed.append(Span(0, extent, 0))
                continue
            is_alike = follow.reach is same and extent == out.shape[follow.axis]
            read = [x if is_alike else _reached(follow, *x, extent) for x in spans[follow.axis]]
            rows = [Span(start, stop - start, start) for start, stop in read]
            fixed.append(rows[0] if len(rows) == 1 else Span(0, 0, 0))
            if len(rows) > 1:
                cuts.append(CutAxis(axis, follow.axis, _table(rows)))
        return Boxes(tuple(fixed), tuple(cuts))

    footprints = tuple(map(Follow, range(out.rank))), *info.footprints
    count = len(info.specs) - 1
    call = TiledCall(0, info, (count, *range(count)), tuple(map(boxes, footprints, info.specs)))
    if info.launch:
        return Tiling((call,), 1, {}, round_up(info.launch.workspace, ALIGNMENT), 0, None)
    return Tiling((call,), 1, {}, 0, call.temporary_bytes, None)


def _edges(info: NodeInfo, axis: int, count: int) -> list[int]:
    extent, grain = info.out.shape[axis], info.grains[axis]
    if count == 1 or grain == WHOLE:
        return [0, extent]
    line = ALIGNMENT // info.out.dtype.itemsize if axis == info.out.rank - 1 else 1
    if not (is_free(extent) or is_free(grain)):
        along = GridAxis(int(extent), int(grain), lcm(int(grain), line))
        return list(map(int, along.edges(count)))
    unit = lcm(grain, line)
    units = ceil_div(extent, unit)
    inner = (ceil_div(units * tile, count) * unit for tile in range(1, count))
    return [0, *(minimum(edge, extent) for edge in inner), extent]


def _reached(follow: Follow, start: int, stop: int, extent: int) -> tuple[int, int]:
    """As `Follow.interval`, with the clipping inside the formulas."""
    low, high = follow.reach(start, stop)
    low = minimum(maximum(low, 0), extent)
    return low, minimum(maximum(high, low), extent)


def _table(rows: list[Span]) -> Array:
    cells = [cell for row in rows for cell in row]
    dtype = object if any(map(is_free, cells)) else np.int64
    return np.fromiter(cells, dtype).reshape(len(rows), -1)
