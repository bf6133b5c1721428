"""Where tile edges fall along the axes of an output."""

from math import lcm
from typing import NamedTuple

import numpy as np

from tilert.ops.base import WHOLE, TensorSpec
from tilert.region import Array, Shape, ceil_div
from tilert.scheduler.plan import ALIGNMENT


class GridAxis(NamedTuple):
    """One axis."""

    extent: int
    grain: int
    preferred: int
    """A multiple of the grain, for tiles that are large enough to keep to it."""

    @property
    def most(self) -> int:
        """The most tiles that there can be."""
        return ceil_div(self.extent, self.grain)

    def unit(self, count: int) -> int:
        return self.preferred if self.preferred * count <= self.extent else self.grain

    def typical(self, count: int) -> tuple[int, int]:
        """An interval of the largest size, away from the edges where there are enough tiles."""
        unit = self.unit(count)
        size = min(self.extent, ceil_div(ceil_div(self.extent, unit), count) * unit)
        start = (self.extent - size) // 2 // unit * unit if count > 2 else 0
        return start, start + size

    def edges(self, count: int) -> Array:
        """The larger tiles come first, so that the smaller ones fill the gaps at the end."""
        unit, tiles = self.unit(count), np.arange(count + 1)
        size, larger = divmod(ceil_div(self.extent, unit), count)
        return np.minimum((tiles * size + np.minimum(tiles, larger)) * unit, self.extent)


def grid_axes(out: TensorSpec, grains: Shape) -> list[GridAxis]:
    """On the last axis, tiles prefer whole cache lines, so that no two share one."""
    found = []
    for axis, (extent, grain) in enumerate(zip(out.shape, grains, strict=True), 1):
        unit = extent if grain == WHOLE else grain
        line = ALIGNMENT // out.dtype.itemsize if axis == out.rank else 1
        found.append(GridAxis(extent, unit, lcm(unit, line)))
    return found
