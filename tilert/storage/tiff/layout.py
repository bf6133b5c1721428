"""How an array is cut into pages and tiles when it is written."""

from math import prod
from typing import NamedTuple

from tilert.dtypes import BOOL, UINT8, DType, kind, type_name
from tilert.errors import InputError
from tilert.region import Shape, ceil_div, round_up
from tilert.storage.arrays import saved_type
from tilert.storage.metadata import Metadata

TILE = 256
"""The side of a tile, in pixels."""
MOST_INTERLEAVED = 4
"""Up to this many channels lie side by side in each pixel, as those of a picture do."""
MOST_SAMPLES = 2**16 - 1
"""The most channels that a page can have."""


class Layout(NamedTuple):
    """The array is (*outer, height, width), followed by its samples if it `has_samples`."""

    outer: Shape
    height: int
    width: int
    dtype: DType
    samples: int = 1
    has_samples: bool = False
    has_planes: bool = False
    """Whether the last outer axis counts the planes of one page. All others count pages."""

    @property
    def shape(self) -> Shape:
        return *self.outer, self.height, self.width, *[self.samples] * self.has_samples

    @property
    def tile(self) -> tuple[int, int]:
        """The format demands multiples of 16."""
        return min(TILE, round_up(self.height, 16)), min(TILE, round_up(self.width, 16))

    @property
    def chunks(self) -> Shape:
        tile = map(min, self.tile, (self.height, self.width))
        return *[1] * len(self.outer), *tile, *[self.samples] * self.has_samples

    @property
    def grid(self) -> Shape:
        """The number of chunks along each axis. A file has its tiles in this grid's order."""
        return tuple(map(ceil_div, self.shape, self.chunks))

    @property
    def bands(self) -> int:
        """The channels of one page."""
        return self.outer[-1] if self.has_planes else self.samples

    @property
    def pages(self) -> Shape:
        return self.outer[:-1] if self.has_planes else self.outer

    @property
    def page_shape(self) -> Shape:
        """The shape that a reader gives to one page."""
        bands, plane = [self.bands] * (self.bands > 1), (self.height, self.width)
        return (*bands, *plane) if self.has_planes else (*plane, *bands)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def halved(self) -> "Layout":
        return self._replace(height=ceil_div(self.height, 2), width=ceil_div(self.width, 2))


def layout_of(axes: str, shape: Shape, dtype: DType) -> Layout:
    """Without names, a page has the last two axes, or three if the last looks like channels."""
    if kind(dtype) in "t?" or len(shape) < 2 or not all(shape):
        raise InputError(f"TIFF cannot hold {type_name(dtype)} {shape}; use .npy")
    stored = UINT8 if dtype == BOOL else saved_type(dtype).newbyteorder("=")
    if not axes:
        is_short = len(shape) > 2 and shape[-1] < min(shape[-3:-1])
        has_samples = is_short or (len(shape) > 2 and shape[-1] <= MOST_INTERLEAVED)
    elif len(axes) == len(shape) and axes.endswith(("yx", "yxc")):
        has_samples = axes.endswith("c")
    else:
        raise InputError(f'TIFF cannot hold shape {shape} with the axes "{axes}"; use .npy')
    if has_samples:
        return Layout(shape[:-3], shape[-3], shape[-2], stored, shape[-1], has_samples=True)
    return Layout(shape[:-2], shape[-2], shape[-1], stored, has_planes=axes.endswith("cyx"))


def arrange(metadata: Metadata, shape: Shape) -> str:
    """Channels are the bands of a page, and further axes count pages."""
    further, channels = split_axes(metadata, shape)
    return further + ("yx" if channels == 1 else "yxc" if channels <= MOST_INTERLEAVED else "cyx")


def split_axes(metadata: Metadata, shape: Shape) -> tuple[str, int]:
    """The axes longer than 1 beside channels, rows and columns, and the number of channels."""
    axes = metadata.axes
    if "y" not in axes or "x" not in axes:
        raise InputError(f'TIFF needs rows and columns, but the axes are "{axes}"; use .npy')
    further = (axis for axis, size in zip(axes, shape, strict=True) if size > 1)
    channels = shape[axes.index("c")] if "c" in axes else 1
    return "".join(axis for axis in further if axis not in "cyx"), channels
