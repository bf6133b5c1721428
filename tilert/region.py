"""Shapes, boxes within a tensor, and the tiles that hold a box's data.

Throughout tilert, a cell is one element of a tensor, and a pixel is all the channels at one
position.
"""

from math import prod
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Sizes: TypeAlias = tuple[int | None, ...]
"""A declared shape, with None for a free size."""
Region: TypeAlias = tuple[tuple[int, int], ...]
"""A box within a tensor: a (start, stop) pair for each axis, with the stop left out."""


class Tile(NamedTuple):
    """The data in one box of a tensor, with the place of that box in the whole."""

    data: Array
    origin: Shape
    """Where `data[0, 0, ...]` stands in the whole tensor."""
    whole: Shape
    """The shape of the whole tensor."""

    @classmethod
    def of(cls, array: Array, region: Region | None = None) -> "Tile":
        """A view of `region`, or of all of `array`."""
        if region is None:
            return cls(array, (0,) * array.ndim, array.shape)
        box: Any = (*(slice(start, stop) for start, stop in region), ...)
        return cls(array[box], tuple(start for start, _ in region), array.shape)

    def bounds(self, axis: int) -> tuple[int, int]:
        """The start and stop of this tile along an axis of the whole tensor."""
        return self.origin[axis], self.origin[axis] + self.data.shape[axis]


def byte_bounds(array: Array) -> tuple[int, int]:
    """The address of an array's lowest byte, and the address after its highest.

    NumPy has this function too, but under no name that its releases 1 and 2 share.
    """
    start: int = array.__array_interface__["data"][0]
    if not array.size:
        return start, start
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    below, above = sum(x for x in reaches if x < 0), sum(x for x in reaches if x > 0)
    return start + below, start + above + array.itemsize


def whole_box(shape: Shape) -> Region:
    return tuple([(0, size) for size in shape])


def box_shape(box: Region) -> Shape:
    return tuple([stop - start for start, stop in box])


def box_cells(box: Region) -> int:
    return prod(box_shape(box))


def hull(a: Region, b: Region) -> Region:
    """The smallest box that holds both."""
    return tuple([(min(x[0], y[0]), max(x[1], y[1])) for x, y in zip(a, b, strict=True)])


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def dense_strides(shape: Shape) -> Shape:
    """The strides, in elements, of a row-major array."""
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))
