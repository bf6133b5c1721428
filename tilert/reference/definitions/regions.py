"""Pooling over regions of interest, a sample at a time."""

from collections.abc import Iterator
from itertools import product
from math import ceil, floor

import numpy as np

from tilert.errors import InputError
from tilert.ops.regions import RoiAlign
from tilert.reference.define import define
from tilert.region import Array


def _neighbours(start: float, size: float, count: int, extent: int) -> Iterator[tuple[int, float]]:
    """The two cells around each sample along one side of a bin, and their weights.

    Samples off the image are all 0, so the nearest ones stand for the rest of a huge bin.
    """
    first, last = 0, count - 1
    if size > extent:
        before, after = (floor((edge - start) / size * count) for edge in (-1, extent))
        first, last = (min(max(sample, 0), count - 1) for sample in (before - 2, after + 2))
    for sample in range(first, last + 1):
        place = start + (sample + 0.5) * size / count
        inside = -1 <= place <= extent
        place = min(max(place, 0), extent - 1)
        yield floor(place), inside * (1 - place % 1)
        yield min(floor(place) + 1, extent - 1), inside * (place % 1)


@define.register
def _roi_align(op: RoiAlign, x: Array, boxes: Array, images: Array) -> Array:
    if not np.isfinite(boxes).all() or images.min() < -len(x) or images.max() >= len(x):
        raise InputError("a region of interest is not finite, or its image is out of range")
    result = np.zeros((len(boxes), *op.bins, x.shape[-1]))
    for box, *place in np.ndindex(result.shape[:-1]):
        sizes = boxes[box, 2:] / op.bins
        counts = [op.samples or ceil(size) for size in sizes]
        sides = map(_neighbours, boxes[box, :2] + sizes * place, sizes, counts, x.shape[1:3])
        image = x[int(images[box])]
        terms = [u * v * image[row, column] for (row, u), (column, v) in product(*sides)]
        if terms and op.kind == "max":
            result[box, *place] = np.max(terms, axis=0)
        elif terms:
            result[box, *place] = np.sum(terms, axis=0) / counts[0] / counts[1]
    return result
