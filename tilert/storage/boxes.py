"""Arithmetic on boxes, which are tuples of one slice for each axis."""

from math import prod
from typing import TypeAlias

from tilert.region import Shape

Box: TypeAlias = tuple[slice, ...]


def whole(shape: Shape) -> Box:
    return tuple(slice(0, size) for size in shape)


def bounded(box: Box, shape: Shape) -> Box:
    """The box with numbers for all its ends, cut off where the array ends."""
    ends = (cut.indices(size) for cut, size in zip(box, shape, strict=True))
    return tuple(slice(start, max(start, stop)) for start, stop, _ in ends)


def sizes(box: Box) -> Shape:
    return tuple(cut.stop - cut.start for cut in box)


def within(box: Box, frame: Box) -> Box:
    """The part of `box` that lies in `frame`, counted from the corner of `frame`."""
    return tuple(
        slice(max(cut.start, edge.start) - edge.start, min(cut.stop, edge.stop) - edge.start)
        for cut, edge in zip(box, frame, strict=True)
    )


def with_shape(box: Box, shape: Shape, other: Shape) -> Box:
    """A box of an array of `shape`, as one of `other`, which differs in its axes of size 1."""
    long = (cut for cut, size in zip(box, shape, strict=True) if size != 1)
    return tuple(slice(0, 1) if size == 1 else next(long) for size in other)


def halved_to(shape: Shape, cells: int) -> Shape:
    """Cuts the longest side down to a power of two, until at most `cells` are left.

    For 10,000 cells, (100, 300) becomes (100, 256), (100, 128) and then (100, 64).
    """
    sides = list(shape)
    while prod(sides) > max(cells, 1):
        longest = sides.index(max(sides))
        sides[longest] = 1 << (sides[longest] - 1).bit_length() - 1
    return tuple(sides)
