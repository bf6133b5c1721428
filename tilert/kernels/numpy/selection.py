"""Choosing cells by their values."""

import numpy as np

from tilert.dtypes import FLOAT64, INT64, extremes, kind
from tilert.kernels.numpy import windows
from tilert.kernels.window import Window
from tilert.region import Array, Shape, Tile

_HIGHEST = np.iinfo(INT64).max


def sort_keys(x: Array) -> Array:
    """int64 in the order of `x`, and equal where it is. NaN is above all numbers."""
    if kind(x.dtype) == "t":
        return np.unique(x, return_inverse=True)[1].reshape(x.shape)
    if kind(x.dtype) == "f":
        wide = x.astype(FLOAT64) + 0.0  # which makes -0 into 0
        bits = wide.view(INT64)
        return np.where(np.isnan(wide), _HIGHEST, np.where(bits < 0, bits ^ _HIGHEST, bits))
    keys: Array = x.astype(INT64) ^ (~_HIGHEST if x.dtype == np.uint64 else 0)
    return keys


def top_k(rows: Array, count: int, *, largest: bool) -> Array:
    """Along the last axis, in time linear in its length but for sorting the few chosen."""
    keys = ~sort_keys(rows) if largest else sort_keys(rows)
    last = np.partition(keys, count - 1)[..., count - 1 : count]
    ahead, level = keys < last, keys == last
    room = count - ahead.sum(-1, keepdims=True)
    chosen = np.flatnonzero(ahead | (level & (level.cumsum(-1) <= room))) % rows.shape[-1]
    chosen = chosen.reshape(*rows.shape[:-1], count)
    order = np.take_along_axis(keys, chosen, -1).argsort(stable=True)
    return np.take_along_axis(chosen, order, -1)


def distinct(rows: Array) -> Array:
    keys = sort_keys(rows)
    order = np.lexsort(keys.T[::-1]) if keys.size else np.arange(len(rows))
    ordered = keys[order]
    ranks = np.zeros(len(rows), INT64)
    ranks[order[1:]] = np.cumsum((ordered[1:] != ordered[:-1]).any(axis=1))
    return ranks


def suppress(out: Array, boxes: Array, scores: Array, overlap: Array, floor: Array) -> None:
    """For one image and class. `boxes` is (boxes, 4)."""
    corners = boxes.astype(FLOAT64).reshape(-1, 2, 2)
    low, high = corners.min(axis=1), corners.max(axis=1)
    areas = (high - low).prod(axis=1)
    left = np.flatnonzero(~(scores <= floor) & ~np.isnan(scores))
    left = left[np.argsort(-scores[left], stable=True)]
    out[...] = -1
    for place in range(len(out)):
        if not left.size:
            return
        best, left = left[0], left[1:]
        out[place] = best
        sides = np.minimum(high[best], high[left]) - np.maximum(low[best], low[left])
        shared = np.maximum(sides, 0).prod(axis=1)
        ratios = shared / (areas[best] + areas[left] - shared)
        left = left[~(ratios.astype(np.float32) > overlap)]


def locate_maxima(out: Tile, x: Tile, window: Window, steps: Shape) -> None:
    """Sums, over the spatial axes, the position of each window's maximum times the axis's step."""
    numbers = np.zeros((1, *x.data.shape[1:-1], 1), INT64)
    for axis, step in enumerate(steps, 1):
        numbers += step * np.arange(*x.bounds(axis))[:, *[None] * (numbers.ndim - 1 - axis)]
    lowest = extremes(x.data.dtype)[0]
    cells = windows.taps(out, x, window, lowest)
    one_image = out._replace(data=out.data[:1])
    places = windows.taps(one_image, x._replace(data=numbers), window, -1)
    best = np.full(out.data.shape, lowest, x.data.dtype)
    out.data[...] = -1
    for cell, place in zip(cells, places, strict=True):
        better = (place >= 0) & ((out.data < 0) | (~(cell <= best) & (best == best)))
        np.copyto(best, cell, where=better)
        np.copyto(out.data, place, where=better)
