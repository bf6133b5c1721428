"""Arithmetic on boxes, which are tuples of one slice for each axis."""

from tilert.region import Shape
from tilert.storage.piecewise import Box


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
