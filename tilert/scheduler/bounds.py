"""Which cells of a tensor a chain's tiles need, derived backward from footprints, axis by axis."""

from typing import Any, NamedTuple

import numpy as np

from tilert.ops.base import WHOLE
from tilert.ops.footprint import Footprint
from tilert.region import Shape

FAR = 1 << 62


class Interval(NamedTuple):
    """An interval of one axis of a tensor, for each position on one axis of the grid."""

    axis: int | None
    """None if it is the same for all tiles; the bounds are then plain numbers."""
    low: Any
    high: Any

    @property
    def size(self) -> Any:
        return self.high - self.low


Bounds = list[Interval]


def input_bounds(footprint: Footprint, out: Bounds, shape: Shape) -> Bounds:
    """What computing `out` needs of an input. Where `out` is empty, so is the result."""
    box = []
    for follow, extent in zip(footprint, shape, strict=True):
        if follow is None:
            box.append(Interval(None, 0, extent))
            continue
        axis, low, high = out[follow.axis]
        if axis is None:
            box.append(
                Interval(None, *(follow.interval(low, high, extent) if low < high else (0, 0)))
            )
        elif (used := low < high).all():
            box.append(Interval(axis, *follow.intervals(low, high, extent)))
        else:
            first, last = follow.intervals(low * used, np.where(used, high, 1), extent)
            box.append(Interval(axis, first * used, last * used))
    return box


def union(first: Bounds, second: Bounds, shape: Shape) -> Bounds:
    """A box that holds both. An axis that would follow two axes of the grid is needed whole."""
    box = []
    for a, b, extent in zip(first, second, shape, strict=True):
        axes = {a.axis, b.axis} - {None}
        if len(axes) > 1:
            box.append(Interval(None, 0, extent))
            continue
        low = np.minimum(*(np.where(x.low < x.high, x.low, FAR) for x in (a, b)))
        high = np.maximum(*(np.where(x.low < x.high, x.high, 0) for x in (a, b)))
        low = np.minimum(low, high)
        box.append(Interval(axes.pop(), low, high) if axes else Interval(None, int(low), int(high)))
    return box


def rounded_to_grain(box: Bounds, grains: Shape, shape: Shape) -> Bounds:
    """The least box that holds `box`, and that an operator with these grains can compute."""
    result, axis_following = [], set()
    for (axis, low, high), grain, extent in zip(box, grains, shape, strict=True):
        if grain == WHOLE or axis in axis_following:
            result.append(Interval(None, 0, extent))
            continue
        if axis is not None:
            axis_following.add(axis)
        if grain > 1:
            used = low < high
            low, high = (
                low // grain * grain * used,
                np.minimum(-(-high // grain) * grain, extent) * used,
            )
        result.append(
            Interval(axis, low, high) if axis is not None else Interval(None, int(low), int(high))
        )
    return result


def axis_following(box: Bounds, grid_axis: int) -> int | None:
    """The first axis of a tensor that follows an axis of the grid."""
    return next((axis for axis, interval in enumerate(box) if interval.axis == grid_axis), None)
