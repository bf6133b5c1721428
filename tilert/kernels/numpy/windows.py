"""NumPy kernels for the convolution and pooling of channels-last tiles."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from string import ascii_lowercase
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilert.kernels.window import Window
from tilert.region import Array, Shape, Tile


class _Patches(NamedTuple):
    """Where the windows of one output tile lie."""

    padded: Shape
    """The shape of the input under them, padding included."""
    inside: tuple[slice, ...]
    """The part of that which the input tile fills."""
    margins: list[tuple[slice, ...]]
    shape: Shape


@lru_cache(maxsize=1024)
def _layout(window: Window, out: tuple[Shape, Shape], x: tuple[Shape, Shape]) -> _Patches:
    """Each tile is given as its origin and its shape."""
    padded, inside, margins = list(x[1]), [slice(None)], []
    for axis, slide in enumerate(window, 1):
        low, high = slide.reach(out[0][axis], out[0][axis] + out[1][axis])
        start, padded[axis] = x[0][axis] - low, high - low
        stop = start + x[1][axis]
        sides = [slice(start)] * (start != 0) + [slice(stop, None)] * (stop != high - low)
        margins += [(*inside, side) for side in sides]
        inside.append(slice(start, stop))
    shape = (*out[1][:-1], *(slide.size for slide in window), padded[-1])
    return _Patches(tuple(padded), tuple(inside), [()] if 0 in x[1] else margins, shape)


def patches(out: Tile, x: Tile, window: Window, fill: Any) -> Array:
    """The window under each output, as a view of shape (batch, *outputs, *taps, channels).

    If a window reaches beyond `x`, the view is of a copy that is padded with `fill`.
    """
    data = x.data
    layout = _layout(window, (out.origin, out.data.shape), (x.origin, data.shape))
    if layout.padded != data.shape:
        data = np.empty(layout.padded, data.dtype)
        data[layout.inside] = x.data
        for margin in layout.margins:
            data[margin] = fill
    batch, *steps, channel = data.strides
    outputs = [step * slide.stride for step, slide in zip(steps, window, strict=True)]
    taps = [step * slide.dilation for step, slide in zip(steps, window, strict=True)]
    strides = batch, *outputs, *taps, channel
    if data.flags.c_contiguous:  # This takes a fifth of the time of `as_strided`.
        return np.ndarray(layout.shape, data.dtype, data, 0, strides)
    return as_strided(data, layout.shape, strides, writeable=False)


def taps(out: Tile, x: Tile, window: Window, fill: Any) -> Iterator[Array]:
    """For each tap of the window, an array of the input cell that it reads for every output."""
    cells = patches(out, x, window, fill)
    for tap in np.ndindex(*(slide.size for slide in window)):
        yield cells[..., *tap, :]


def convolve(
    out: Tile, x: Tile, filters: Array, window: Window, matmul: Callable[..., object] = np.matmul
) -> None:
    """Convolves by copying out the patches and multiplying them with the filters (im2col).

    `filters` has the shape (output channels, *taps, input channels of a group), and the tiles hold
    whole groups.
    """
    if not filters.size:
        out.data[...] = 0
        return
    cells = patches(out, x, window, 0)
    channels, depth = filters.shape[0], filters.shape[-1]
    groups = x.data.shape[-1] // depth
    if depth == 1 and groups == channels and matmul is np.matmul:
        _depthwise(out.data, cells, filters[..., 0])
        return
    pixels = out.data.size // channels
    if groups == 1 and out.data.flags.c_contiguous:
        columns = filters.reshape(channels, -1).T
        matmul(cells.reshape(pixels, -1), columns, out.data.reshape(pixels, channels))
        return
    by_group = np.moveaxis(cells.reshape(*cells.shape[:-1], groups, depth), -2, 0)
    right = filters.reshape(groups, channels // groups, -1).transpose(0, 2, 1)
    sums = np.empty((groups, pixels, channels // groups), out.data.dtype)
    matmul(by_group.reshape(groups, pixels, -1), right, sums)
    out.data[...] = sums.transpose(1, 0, 2).reshape(out.data.shape)


def _depthwise(out: Array, cells: Array, filters: Array) -> None:
    weights = filters.transpose(*range(1, filters.ndim), 0).copy()
    axes = ascii_lowercase[: weights.ndim]
    np.einsum(f"...{axes},{axes}->...{axes[-1]}", cells, weights, out=out)


def pool(out: Tile, x: Tile, window: Window, combine: np.ufunc, fill: Any) -> None:
    """Combines each window's cells in row-major order. Padded cells count as `fill`."""
    cells = taps(out, x, window, fill)
    out.data[...] = next(cells)
    for cell in cells:
        combine(out.data, cell, out=out.data)
