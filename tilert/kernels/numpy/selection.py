"""NumPy kernels that choose cells by their values: top-k, unique, suppression and argmax pools."""

import numpy as np

from tilert.dtypes import FLOAT64, INT64, extremes, kind
from tilert.kernels.numpy import windows
from tilert.kernels.window import Window
from tilert.region import Array, Shape, Tile

BOXES_AT_ONCE = 64
"""How many candidate boxes non-maximum suppression compares in one NumPy call.

They are enough to hide the cost of the call, and few enough that most pairs are worth comparing.
"""
_HIGHEST = np.iinfo(INT64).max


def sort_keys(x: Array) -> Array:
    """Maps `x` to int64 keys that sort and tie as its values do. NaN is above all numbers."""
    if kind(x.dtype) == "t":
        return np.unique(x, return_inverse=True)[1].reshape(x.shape)
    if kind(x.dtype) == "f":
        # Adding zero turns -0 into 0, so that the two get one key.
        wide = x.astype(FLOAT64) + 0.0
        bits = wide.view(INT64)
        return np.where(np.isnan(wide), _HIGHEST, np.where(bits < 0, bits ^ _HIGHEST, bits))
    keys: Array = x.astype(INT64) ^ (~_HIGHEST if x.dtype == np.uint64 else 0)
    return keys


def top_k(rows: Array, count: int, *, largest: bool) -> Array:
    """The indices of the `count` most extreme values along the last axis, the most extreme first.

    Only the chosen values are sorted, so the time is otherwise linear in the length of a row.
    """
    keys = ~sort_keys(rows) if largest else sort_keys(rows)
    last = np.partition(keys, count - 1)[..., count - 1 : count]
    ahead, level = keys < last, keys == last
    room = count - ahead.sum(-1, keepdims=True)
    chosen = np.flatnonzero(ahead | (level & (level.cumsum(-1) <= room))) % rows.shape[-1]
    chosen = chosen.reshape(*rows.shape[:-1], count)
    order = np.take_along_axis(keys, chosen, -1).argsort(kind="stable")
    return np.take_along_axis(chosen, order, -1)


def distinct(rows: Array) -> Array:
    """For each row of a matrix, the number of different rows that sort before it."""
    keys = sort_keys(rows)
    order = np.lexsort(keys.T[::-1]) if keys.size else np.arange(len(rows))
    ordered = keys[order]
    ranks = np.zeros(len(rows), INT64)
    ranks[order[1:]] = np.cumsum((ordered[1:] != ordered[:-1]).any(axis=1))
    return ranks


def suppress_boxes(out: Array, boxes: Array, scores: Array, overlap: Array, floor: Array) -> None:
    """Non-maximum suppression for one image and one class. `boxes` has the shape (boxes, 4).

    `out` gets the indices of the boxes that are kept, from the highest score down, and then -1.
    """
    ranked = np.flatnonzero(~(scores <= floor) & ~np.isnan(scores))
    ranked = ranked[np.argsort(-scores[ranked], kind="stable")]
    kept: list[int] = []
    for start in range(0, len(ranked), BOXES_AT_ONCE):
        block = ranked[start : start + BOXES_AT_ONCE]
        block = block[~(_overlaps(boxes[kept], boxes[block]) > overlap).any(axis=0)]
        rivals = _overlaps(boxes[block], boxes[block]) > overlap
        dropped = np.zeros(len(block), bool)
        for place, box in enumerate(block.tolist()):
            if not dropped[place]:
                kept.append(box)
                dropped |= rivals[place]
        if len(kept) >= len(out):
            break
    out[...] = -1
    out[: len(kept)] = kept[: len(out)]


def _overlaps(these: Array, those: Array) -> Array:
    """The intersection over union of each pair, as float32."""
    a, b = these.T.astype(FLOAT64)[:, :, None], those.T.astype(FLOAT64)[:, None]
    shared = area_a = area_b = np.ones(())
    for axis in range(2):
        (a_low, a_high), (b_low, b_high) = (np.sort(box[axis::2], axis=0) for box in (a, b))
        shared = shared * np.maximum(np.minimum(a_high, b_high) - np.maximum(a_low, b_low), 0)
        area_a, area_b = area_a * (a_high - a_low), area_b * (b_high - b_low)
    ratios: Array = shared / (area_a + area_b - shared)
    return ratios.astype(np.float32)


def locate_maxima(out: Tile, x: Tile, window: Window, steps: Shape) -> None:
    """Finds where each window has its maximum, as one number.

    That number is the sum, over the spatial axes, of the position times the axis's entry in
    `steps`.
    """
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
