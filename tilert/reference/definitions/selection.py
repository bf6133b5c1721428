"""The definitions of the operators that choose cells, using Python's own sorting."""

from typing import Any

import numpy as np

from tilert.ops.selection import Distinct, MaxPoolIndices, NonMaxSuppression, NonZero, TopK
from tilert.reference.define import define
from tilert.region import Array


def _key(value: Any) -> tuple[bool, Any]:
    """Puts NaN last, and makes it equal to itself."""
    return (True, 0) if value != value else (False, value)


@define.register
def _top_k(op: TopK, x: Array) -> Array:
    def choose(row: Array) -> Array:
        keys = list(map(_key, row.tolist()))
        order = sorted(range(len(keys)), key=keys.__getitem__, reverse=op.largest)
        return np.array(order[: op.count])

    return np.apply_along_axis(choose, op.axis, x)


@define.register
def _nonzero(op: NonZero, mask: Array) -> Array:
    return np.argwhere(mask).T


@define.register
def _distinct(op: Distinct, rows: Array) -> Array:
    keys = [tuple(map(_key, row)) for row in rows.tolist()]
    ranks = {key: rank for rank, key in enumerate(sorted(set(keys)))}
    return np.array([ranks[key] for key in keys])


def _overlap(a: Array, b: Array) -> Any:
    shared = area_a = area_b = np.float64(1)
    for axis in range(2):
        (a_low, a_high), (b_low, b_high) = sorted(a[axis::2]), sorted(b[axis::2])
        shared *= max(0, min(a_high, b_high) - max(a_low, b_low))
        area_a, area_b = area_a * (a_high - a_low), area_b * (b_high - b_low)
    return np.float32(shared / (area_a + area_b - shared))


@define.register
def _non_max_suppression(
    op: NonMaxSuppression, boxes: Array, scores: Array, overlap: Array, floor: Array
) -> Array:
    result = np.full((*scores.shape[:2], op.limit), -1)
    for image, label in np.ndindex(scores.shape[:2]):
        row, corners = scores[image, label], boxes[image]
        kept: list[int] = []
        worthy = np.flatnonzero(~np.isnan(row) & ~(row <= floor)).tolist()
        for box in sorted(worthy, key=row.item, reverse=True):
            overlaps = (_overlap(corners[box], corners[other]) > overlap for other in kept)
            if len(kept) < op.limit and not any(overlaps):
                kept.append(box)
        result[image, label, : len(kept)] = kept
    return result


@define.register
def _max_pool_indices(op: MaxPoolIndices, x: Array) -> Array:
    axes = list(zip(op.window, x.shape[1:], strict=False))
    result = np.full((len(x), *(slide.outputs(extent) for slide, extent in axes), x.shape[-1]), -1)
    for pixel in np.ndindex(result.shape[1:-1]):
        lines = []
        for position, (slide, extent) in zip(pixel, axes, strict=True):
            line = position * slide.stride - slide.before + slide.dilation * np.arange(slide.size)
            lines.append(line[(line >= 0) & (line < extent)])
        cells = np.reshape(np.meshgrid(*lines, indexing="ij"), (len(lines), -1))
        if cells.size:
            result[:, *pixel] = np.dot(op.steps, cells)[x[:, *cells].argmax(axis=1)]
    return result
