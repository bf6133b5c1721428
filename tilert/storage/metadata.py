"""What a file says of its array beside the cells: names of axes, sizes of cells, a place on Earth.

A result takes the Metadata of its source. The figures in it stay those of the source, and `grids`
says where the result's cells lie among the source's, so that each format adjusts what it keeps.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from tilert.region import Array
from tilert.storage.piecewise import Source

AXES = "btczyx"
"""The letters for batch, time, channels, and the three axes of space."""
UNNAMED = "?"
"""The letter of an axis that a file does not name, or names as none of AXES."""


class Grid(NamedTuple):
    """Where a result's cells lie along one axis, counted in cells of the source.

    Cell n of the source covers n to n + 1, and cell n of the result runs from `start + n * step`
    for one `step`. A result four times finer, of a window from cell 100 on, has Grid(100, 1/4).
    """

    start: Fraction = Fraction(0)
    step: Fraction = Fraction(1)

    @property
    def first_centre(self) -> Fraction:
        """How far the centre of the result's first cell lies from that of the source's first."""
        return self.start + (self.step - 1) / 2


class Spacing(NamedTuple):
    """The size of a cell along one axis."""

    size: float
    unit: str = ""
    """As OME-Zarr spells it, such as "micrometer" or "second". It is empty if it is not known."""
    origin: float = 0
    """The position of the first cell's centre."""


@dataclass(frozen=True)
class Metadata:
    axes: str = ""
    """A letter for each axis of the cells. It is empty for a bare array, which names none."""
    is_picture: bool = False
    """Whether it is one plane of grey or RGB, perhaps with alpha as the last of 2 or 4 channels."""
    is_measured: bool = False
    """Whether its integers are measurements, such as Hounsfield units, which need no scaling."""
    is_labels: bool = False
    """Whether its values are class numbers, which a pyramid must not average."""
    has_pyramid: bool = False
    nodata: float | None = None
    """The value that marks a cell as missing, which may be NaN."""
    is_georeferenced: bool = False
    spacings: Mapping[str, Spacing] = field(default_factory=dict)
    """The source's, by the letter of the axis. See `spacing`."""
    colour_profile: bytes | None = None
    """An ICC profile. A writer keeps it only if it is for the result's number of colours."""
    dots_per_inch: tuple[float, float] | None = None
    """The source's resolution along x and y. See `resolution`."""
    header: object = None
    """What only a file of the same format can take over, as that format's own record."""
    grids: Mapping[str, Grid] = field(default_factory=dict)

    def grid(self, axis: str) -> Grid:
        return self.grids.get(axis, Grid())

    def resolution(self) -> tuple[float, float] | None:
        """The dots per inch of this array's own cells along x and y, if they are known."""
        if not self.dots_per_inch:
            return None
        x, y = self.dots_per_inch
        return x / float(self.grid("x").step), y / float(self.grid("y").step)

    def spacing(self, axis: str) -> Spacing | None:
        """The size and the position of this array's own cells along an axis, if they are known."""
        if (given := self.spacings.get(axis)) is None:
            return None
        grid = self.grid(axis)
        origin = given.origin + given.size * float(grid.first_centre)
        return Spacing(given.size * float(grid.step), given.unit, origin)


class Described(NamedTuple):
    """An opened file."""

    cells: Array | Source
    """In the shape that they were saved in. They may be mapped, and of either byte order."""
    metadata: Metadata = Metadata()
    mask: Array | Source | None = None
    """Rows by columns of any integers, or booleans, in which 0 marks a pixel as missing."""
