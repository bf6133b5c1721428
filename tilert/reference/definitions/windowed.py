"""Convolution and pooling, a tap at a time."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from tilert.dtypes import extremes
from tilert.kernels.window import Window
from tilert.ops.windowed import Conv, Pool
from tilert.reference.define import define
from tilert.region import Array, Shape


def _taps(x: Array, window: Window, fill: Any) -> Iterator[tuple[Shape, Array]]:
    """Each tap, with the cell that it meets at every output."""
    pads = [(0, 0), *((slide.before, slide.after) for slide in window), (0, 0)]
    padded = np.pad(x, pads, constant_values=np.array(fill, x.dtype))
    for tap in np.ndindex(*(slide.size for slide in window)):
        cells = [slice(None)]
        for position, slide, extent in zip(tap, window, padded.shape[1:], strict=False):
            room = (slide.size - 1 - position) * slide.dilation
            cells.append(slice(position * slide.dilation, extent - room, slide.stride))
        yield tap, padded[tuple(cells)]


@define.register
def _conv(op: Conv, x: Array, filters: Array) -> Any:
    channels, depth = filters.shape[0], filters.shape[-1]
    total: Any = 0
    for tap, cells in _taps(x, op.window, 0):
        pixels = cells.shape[:-1]
        grouped = cells.reshape(*pixels, op.groups, depth)
        weights = np.moveaxis(filters, 0, -2)[tap].reshape(op.groups, channels // op.groups, depth)
        products = np.einsum("...gi,goi->...go", grouped, weights, optimize=depth > 1)
        total = total + products.reshape(*pixels, channels)
    return total


@define.register
def _pool(op: Pool, x: Array) -> Any:
    if op.kind == "max":
        return reduce(np.maximum, (c for _, c in _taps(x, op.window, extremes(x.dtype)[0])))
    total = sum(cells for _, cells in _taps(x * x if op.kind == "l2" else x, op.window, 0))
    if op.kind == "sum":
        return total
    # Mark the cells that count in the padded image, then sum the marks under each window.
    counted = op.counted or ((0, 0),) * len(op.window)
    marks = np.ones(())
    for slide, extent, (before, after) in zip(op.window, x.shape[1:], counted, strict=False):
        cells = np.arange(-slide.before, extent + slide.after)
        marks = np.multiply.outer(marks, (cells >= -before) & (cells < extent + after))
    unpadded = tuple(slide._replace(before=0, after=0) for slide in op.window)
    mean = total / sum(cells for _, cells in _taps(marks[None, ..., None], unpadded, 0))
    return np.sqrt(mean) if op.kind == "l2" else mean
