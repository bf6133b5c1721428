"""Where tile edges fall along the axes of an output."""

from math import lcm
from typing import NamedTuple

import numpy as np

from tilert.ops.base import WHOLE, TensorSpec
from tilert.region import Array, Shape, ceil_div
from tilert.scheduler.plan import ALIGNMENT


class GridAxis(NamedTuple):
    """One axis of an output, to be cut into tiles. All figures count cells."""

    extent: int
    grain: int
    preferred: int
    """A multiple of the grain, on which edges fall if the tiles are large enough for that."""

    @property
    def max_tiles(self) -> int:
        return ceil_div(self.extent, self.grain)

    def unit(self, count: int) -> int:
        """What the edges are multiples of, if there are `count` tiles."""
        return self.preferred if self.preferred * count <= self.extent else self.grain

    def typical(self, count: int) -> tuple[int, int]:
        """The ends of a tile of the largest size. It is an inner one if there are any."""
        unit = self.unit(count)
        size = min(self.extent, ceil_div(ceil_div(self.extent, unit), count) * unit)
        start = (self.extent - size) // 2 // unit * unit if count > 2 else 0
        return start, start + size

    def edges(self, count: int) -> Array:
        """The ends of all tiles. Larger ones come first, so smaller ones fill a stage's end."""
        unit, tiles = self.unit(count), np.arange(count + 1)
        size, larger = divmod(ceil_div(self.extent, unit), count)
        return np.minimum((tiles * size + np.minimum(tiles, larger)) * unit, self.extent)


def grid_axes(out: TensorSpec, grains: Shape) -> list[GridAxis]:
    """The axes of `out`. On the last, tiles prefer whole cache lines, so that no two share one."""
    found = []
    for axis, (extent, grain) in enumerate(zip(out.shape, grains, strict=True), 1):
        unit = extent if grain == WHOLE else grain
        line = ALIGNMENT // (out.dtype.itemsize or ALIGNMENT) if axis == out.rank else 1
        found.append(GridAxis(extent, unit, lcm(unit, line)))
    return found
