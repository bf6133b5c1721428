"""Footprints: which part of an input is needed to compute a box of the output.

A footprint treats each axis of the input by itself. The axis is either read whole, or follows one
axis of the output through a function from intervals to intervals, its reach.

Take a convolution from (1, 8, 3) to (1, 4, 16), whose `slide` has 3 taps, a stride of 2 and one
cell of padding on each side:

    input axis    footprint                 output interval    input interval
    batch         Follow(0)                 (0, 1)             (0, 1)
    position      Follow(1, slide.reach)    (1, 3)             (1, 6)
    channels      None                      any                (0, 3)

The positions (0, 2) would reach (-1, 4), which is clipped to (0, 4). So neighbouring tiles read
overlapping boxes, and the kernel supplies the padding.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilert.region import Array, Region, Shape

Reach: TypeAlias = Callable[[Any, Any], tuple[Any, Any]]
"""Maps the start and stop of a non-empty output interval to those of the input interval.

It is called with integers and with arrays of them. Widening the output interval must never narrow
the result. The result may stick out of the input, or miss it, since it is clipped afterwards.
"""


def same(start: Any, stop: Any) -> tuple[Any, Any]:
    """The reach of an axis on which each output cell reads the input cell at its own position."""
    return start, stop


def shifted(before: int, after: int) -> Reach:
    """The reach that adds `before` to the start and `after` to the stop."""
    return lambda start, stop: (start + before, stop + after)


def blocks(outputs: int, inputs: int) -> Reach:
    """The reach by which each block of `outputs` cells needs the matching block of `inputs` cells.

    With blocks(2, 3), the outputs (1, 4) touch the first two blocks, and need the inputs (0, 6).
    """
    return lambda start, stop: (start // outputs * inputs, -(-stop // outputs) * inputs)


class Follow(NamedTuple):
    """Says that an input axis's interval is `reach` of the interval on the output's `axis`."""

    axis: int
    reach: Reach = same

    def interval(self, start: int, stop: int, extent: int) -> tuple[int, int]:
        """The input cells that outputs `start` to `stop` need, clipped to an axis of `extent`."""
        low, high = self.reach(start, stop)
        low = min(max(int(low), 0), extent)
        return low, min(max(int(high), low), extent)

    def intervals(self, starts: Array, stops: Array, extent: int) -> tuple[Array, Array]:
        """Does what `interval` does, for arrays of starts and stops."""
        low, high = self.reach(starts, stops)
        low = np.minimum(np.maximum(low, np.zeros_like(starts)), extent)
        return low, np.minimum(np.maximum(high, low), extent)


class Footprint(tuple[Follow | None, ...]):
    """For each axis of one input, the output axis that it follows, or None if it is read whole."""

    __slots__ = ()

    @classmethod
    def whole(cls, rank: int) -> "Footprint":
        """The footprint of an input that every tile reads entirely."""
        return cls([None] * rank)

    @classmethod
    def nothing(cls, rank: int, out_rank: int) -> "Footprint":
        """The footprint of an input that is not read.

        Its boxes are empty, unless the input or the output is a scalar.
        """
        return cls([Follow(0, blocks(1, 0)) if out_rank else None] * rank)

    @classmethod
    def aligned(cls, rank: int, changes: dict[int, Reach | None] | None = None) -> "Footprint":
        """The footprint in which each axis follows the same axis of the output, cell for cell.

        `changes` gives some axes another reach, or None to have them read whole.
        """
        reaches = [(changes or {}).get(axis, same) for axis in range(rank)]
        return cls(reach and Follow(axis, reach) for axis, reach in enumerate(reaches))

    @classmethod
    def broadcast(cls, shape: Shape, out: Shape) -> "Footprint":
        """The footprint of an input of `shape` that NumPy's rules broadcast to `out`."""
        axes = enumerate(shape, len(out) - len(shape))
        return cls(Follow(axis) if size == out[axis] else None for axis, size in axes)

    def region(self, out: Region, shape: Shape) -> Region:
        """The box of an input of `shape` that is needed to compute the box `out` of the output."""
        return tuple(
            follow.interval(*out[follow.axis], extent) if follow else (0, extent)
            for follow, extent in zip(self, shape, strict=True)
        )
