"""Which part of an input a box of the output needs, an axis at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilert.region import Array, Region, Shape

Reach: TypeAlias = Callable[[Any, Any], tuple[Any, Any]]
"""From the start and stop of a non-empty output interval to those of the input interval.

It is called with integers and with arrays of them. A wider interval reaches no less far. The
result may stick out of the input, or miss it: it is clipped afterwards.
"""


def same(start: Any, stop: Any) -> tuple[Any, Any]:
    return start, stop


def shifted(before: int, after: int) -> Reach:
    """Adds `before` to the start and `after` to the stop."""
    return lambda start, stop: (start + before, stop + after)


def blocks(outputs: int, inputs: int) -> Reach:
    """Each block of `outputs` cells needs the matching block of `inputs` cells."""
    return lambda start, stop: (start // outputs * inputs, -(-stop // outputs) * inputs)


class Follow(NamedTuple):
    """An input axis whose interval is decided by one axis of the output."""

    axis: int
    reach: Reach = same

    def interval(self, start: int, stop: int, extent: int) -> tuple[int, int]:
        low, high = self.reach(start, stop)
        low = min(max(int(low), 0), extent)
        return low, min(max(int(high), low), extent)

    def intervals(self, starts: Array, stops: Array, extent: int) -> tuple[Array, Array]:
        """`interval`, for many at once."""
        low, high = self.reach(starts, stops)
        low = np.minimum(np.maximum(low, np.zeros_like(starts)), extent)
        return low, np.minimum(np.maximum(high, low), extent)


class Footprint(tuple[Follow | None, ...]):
    """For each axis of an input, what it follows, or None if it is read whole."""

    __slots__ = ()

    @classmethod
    def whole(cls, rank: int) -> "Footprint":
        return cls([None] * rank)

    @classmethod
    def nothing(cls, rank: int, out_rank: int) -> "Footprint":
        """That of an input which is not read: empty, unless the input or the output is a scalar."""
        return cls([Follow(0, blocks(1, 0)) if out_rank else None] * rank)

    @classmethod
    def aligned(cls, rank: int, changes: dict[int, Reach | None] | None = None) -> "Footprint":
        """Each axis follows the same axis of the output: cell for cell, but for `changes`."""
        reaches = [(changes or {}).get(axis, same) for axis in range(rank)]
        return cls(reach and Follow(axis, reach) for axis, reach in enumerate(reaches))

    @classmethod
    def broadcast(cls, shape: Shape, out: Shape) -> "Footprint":
        """That of an input which NumPy's rules stretch to `out`."""
        axes = enumerate(shape, len(out) - len(shape))
        return cls(Follow(axis) if size == out[axis] else None for axis, size in axes)

    def region(self, out: Region, shape: Shape) -> Region:
        """The box, in an input of `shape`, that `out` needs."""
        return tuple(
            follow.interval(*out[follow.axis], extent) if follow else (0, extent)
            for follow, extent in zip(self, shape, strict=True)
        )
