"""Bounds inference: which cells of each tensor are needed, from a result backward.

It works on all tiles at once. An axis of a tensor follows at most one axis of the grid, so its
bounds are one array with an entry for each position on that axis, and never one for each tile.
"""

from collections.abc import Hashable, Iterable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from tilert.ops.base import WHOLE
from tilert.ops.footprint import Footprint
from tilert.region import Shape, round_up

FAR = 1 << 62
"""A position beyond any axis. It keeps an empty interval out of a minimum."""

Key = TypeVar("Key", bound=Hashable)


class Interval(NamedTuple):
    """Cells `low` to `high` of one axis of a tensor, for each position on one axis of the grid."""

    axis: int | None
    """The grid's axis. If it is None, all tiles need the same, and the ends are plain numbers."""
    low: Any
    high: Any

    @property
    def size(self) -> Any:
        return self.high - self.low


Bounds = list[Interval]
"""An Interval for each axis of a tensor."""


class BoundsInference(Generic[Key]):
    """Carries bounds from nodes to their inputs. Visit a node after all that read it.

    If rows 4 to 8 of a padded 3x3 convolution are needed, so are rows 3 to 9 of its input. If
    another node needs rows 0 to 4 of that input, it must have rows 0 to 9.
    """

    def __init__(self, root: Key, bounds: Bounds) -> None:
        self.pending = {root: bounds}
        """What is needed so far of each tensor that has not been visited."""

    def visit(self, tensor: Key, grains: Shape, shape: Shape) -> Bounds:
        """What must be computed of a tensor: all that its readers need, in whole grains."""
        return _rounded_to_grain(self.pending.pop(tensor), grains, shape)

    def read(self, out: Bounds, inputs: Iterable[tuple[Key, Footprint, Shape]]) -> list[Bounds]:
        """What computing `out` reads of each input. That is added to what is pending for it."""
        found = []
        for tensor, footprint, shape in inputs:
            found.append(bounds := _input_bounds(footprint, out, shape))
            earlier = self.pending.get(tensor)
            self.pending[tensor] = bounds if earlier is None else _union(earlier, bounds, shape)
        return found


def axis_following(bounds: Bounds, grid_axis: int) -> int | None:
    """The first axis of a tensor that follows an axis of the grid."""
    return next((n for n, interval in enumerate(bounds) if interval.axis == grid_axis), None)


def _input_bounds(footprint: Footprint, out: Bounds, shape: Shape) -> Bounds:
    """What computing `out` needs of an input. Where `out` is empty, so is the result."""
    bounds = []
    for follow, extent in zip(footprint, shape, strict=True):
        axis, low, high = out[follow.axis] if follow else Interval(None, 0, extent)
        if follow and axis is None:
            low, high = follow.interval(low, high, extent) if low < high else (0, 0)
        elif follow and (used := low < high).all():
            low, high = follow.intervals(low, high, extent)
        elif follow:
            first, last = follow.intervals(low * used, np.where(used, high, 1), extent)
            low, high = first * used, last * used
        bounds.append(Interval(axis, low, high))
    return bounds


def _union(first: Bounds, second: Bounds, shape: Shape) -> Bounds:
    """Bounds that hold both. An axis that would follow two axes of the grid is needed whole."""
    bounds = []
    for a, b, extent in zip(first, second, shape, strict=True):
        axes = {a.axis, b.axis} - {None}
        if len(axes) > 1:
            bounds.append(Interval(None, 0, extent))
            continue
        low = np.minimum(*(np.where(x.low < x.high, x.low, FAR) for x in (a, b)))
        high = np.maximum(*(np.where(x.low < x.high, x.high, 0) for x in (a, b)))
        bounds.append(_interval(axes.pop() if axes else None, np.minimum(low, high), high))
    return bounds


def _rounded_to_grain(bounds: Bounds, grains: Shape, shape: Shape) -> Bounds:
    """The least bounds that hold these, and that an operator with these grains can compute."""
    rounded, followed = [], set()
    for (axis, low, high), grain, extent in zip(bounds, grains, shape, strict=True):
        if grain == WHOLE or axis in followed:
            rounded.append(Interval(None, 0, extent))
            continue
        if axis is not None:
            followed.add(axis)
        if grain > 1:
            used = low < high
            low = low // grain * grain * used
            high = np.minimum(round_up(high, grain), extent) * used
        rounded.append(_interval(axis, low, high))
    return rounded


def _interval(axis: int | None, low: Any, high: Any) -> Interval:
    return Interval(None, int(low), int(high)) if axis is None else Interval(axis, low, high)
