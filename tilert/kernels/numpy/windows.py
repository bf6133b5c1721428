"""NumPy kernels for the convolution and pooling of channels-last tiles."""

from collections.abc import Iterator
from string import ascii_lowercase
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilert.kernels.window import Window
from tilert.region import Array, Tile


def patches(out: Tile, x: Tile, window: Window, fill: Any) -> Array:
    """The window under each output, as a view of shape (batch, *outputs, *taps, channels).

    If a window reaches beyond `x`, the view is of a copy that is padded with `fill`.
    """
    shape, inside = list(x.data.shape), [slice(None)]
    for axis, slide in enumerate(window, 1):
        low, high = slide.reach(*out.bounds(axis))
        start, stop = x.bounds(axis)
        shape[axis] = high - low
        inside.append(slice(start - low, stop - low))
    data = x.data
    if tuple(shape) != data.shape:
        data = np.full(shape, fill, data.dtype)
        data[tuple(inside)] = x.data
    batch, *steps, channel = data.strides
    return as_strided(
        data,
        (*out.data.shape[:-1], *(slide.size for slide in window), shape[-1]),
        (
            batch,
            *(step * slide.stride for step, slide in zip(steps, window, strict=True)),
            *(step * slide.dilation for step, slide in zip(steps, window, strict=True)),
            channel,
        ),
        writeable=False,
    )


def taps(out: Tile, x: Tile, window: Window, fill: Any) -> Iterator[Array]:
    """For each tap of the window, an array of the input cell that it reads for every output."""
    cells = patches(out, x, window, fill)
    for tap in np.ndindex(*(slide.size for slide in window)):
        yield cells[..., *tap, :]


def convolve(out: Tile, x: Tile, filters: Array, window: Window) -> None:
    """Convolves by copying out the patches and multiplying them with the filters (im2col).

    `filters` has the shape (output channels, *taps, input channels of a group), and the tiles hold
    whole groups.
    """
    cells = patches(out, x, window, 0)
    channels, depth = filters.shape[0], filters.shape[-1]
    groups = x.data.shape[-1] // depth
    if depth == 1 and groups == channels:
        _depthwise(out.data, cells, filters[..., 0])
        return
    pixels = out.data.size // channels
    by_group = np.moveaxis(cells.reshape(*cells.shape[:-1], groups, depth), -2, 0)
    left = by_group.reshape(groups, pixels, -1)
    right = filters.reshape(groups, channels // groups, -1).transpose(0, 2, 1)
    if groups == 1 and out.data.flags.c_contiguous:
        np.matmul(left[0], right[0], out=out.data.reshape(pixels, channels))
    else:
        out.data[...] = np.matmul(left, right).transpose(1, 0, 2).reshape(out.data.shape)


def _depthwise(out: Array, cells: Array, filters: Array) -> None:
    weights = np.ascontiguousarray(np.moveaxis(filters, 0, -1))
    axes = ascii_lowercase[: weights.ndim]
    np.einsum(f"...{axes},{axes}->...{axes[-1]}", cells, weights, out=out)


def pool(out: Tile, x: Tile, window: Window, combine: np.ufunc, fill: Any) -> None:
    """Combines each window's cells in row-major order. Padded cells count as `fill`."""
    cells = taps(out, x, window, fill)
    out.data[...] = next(cells)
    for cell in cells:
        combine(out.data, cell, out=out.data)
