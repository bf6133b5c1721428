"""NumPy kernels that read and write cells by index.

The data and the indices have one rank, and the indices broadcast.
"""

from collections.abc import Sequence
from math import prod
from typing import Literal

import numpy as np

from tilert.dtypes import FLOAT64, INT64, kind
from tilert.errors import InputError
from tilert.region import Array, Shape, Tile
from tilert.sizes import maximum, minimum

Combiner = Literal["replace", "add", "multiply", "maximum", "minimum", "mean"]

SCATTER_BATCH = 1 << 14
"""The updates that are applied at once, which bounds the memory that a scatter takes."""


def checked_indices(indices: Array, extent: int) -> Array:
    """The indices as int64, with negative ones counted from the end.

    Raises InputError if one lies outside an axis of `extent` cells.
    """
    low, high = (int(indices.min()), int(indices.max())) if indices.size else (0, -1)
    if low < -extent or high >= extent:
        wrong = low if low < -extent else high
        raise InputError(f"index {wrong} is out of range for an axis of size {extent}")
    cells = indices.astype(INT64, copy=False)
    return np.where(cells < 0, cells + extent, cells) if low < 0 else cells


def gather(out: Array, x: Array, axes: Shape, indices: Sequence[Array]) -> None:
    """Fills `out` with the cells of `x` that `indices` name along `axes`."""
    order, cells = _address(x.shape, x.shape, axes, indices)
    out.transpose(order)[...] = x.transpose(order)[cells]


def scatter(
    out: Tile, updates: Array, axes: Shape, indices: Sequence[Array], combiner: Combiner
) -> None:
    """Applies those of `updates` that fall on `out`, in row-major order."""
    if not updates.size:
        return
    axis, count = scatter_batch(updates.shape, axes)
    if count < updates.shape[axis] and combiner != "mean":
        for first in range(0, updates.shape[axis], count):
            batch = (*[slice(None)] * axis, slice(first, first + count))
            parts = [index[batch] if index.shape[axis] > 1 else index for index in indices]
            scatter(out, updates[batch], axes, parts, combiner)
        return
    order, cells = _address(out.whole, updates.shape, axes, indices)
    covered = (slice(None if axis in axes else size) for axis, size in enumerate(updates.shape))
    target, updates = out.data[tuple(covered)].transpose(order), updates.transpose(order)
    local = [c - out.origin[a] if a in axes else c for a, c in zip(order, cells, strict=False)]
    here = np.ones(updates.shape[: len(local)], bool)
    for cell, size in zip(local, target.shape, strict=False):
        here &= (cell >= 0) & (cell < size)
    places = tuple(np.broadcast_to(cell, here.shape)[here] for cell in local)
    if combiner == "replace":
        target[places] = updates[here]
    elif combiner == "mean":
        _average(target, places, updates[here])
    else:
        getattr(np, combiner).at(target, places, updates[here])


def scatter_batch(shape: Shape, axes: Shape) -> tuple[int, int]:
    """For updates of `shape`, an axis that keeps their order, and its cells in one batch."""
    axis = min((axis for axis in axes if shape[axis] > 1), default=axes[0])
    others = prod(shape[:axis]) * prod(shape[axis + 1 :])
    return axis, minimum(maximum(SCATTER_BATCH // max(others, 1), 1), shape[axis])


def _address(
    extents: Shape, counts: Shape, axes: Shape, indices: Sequence[Array]
) -> tuple[list[int], tuple[Array, ...]]:
    """Prepares NumPy's advanced indexing: an order of the axes, and indices for the first few.

    No index varies along the remaining axes, so whole runs of cells are moved there. `extents` is
    the shape that is indexed. An axis that needs an index but is not among `axes` gets 0, 1, 2, ...
    up to its entry in `counts`.
    """
    every = range(len(extents))
    bound = [a for a in every if a in axes or any(index.shape[a] != 1 for index in indices)]
    free = tuple(axis for axis in every if axis not in bound)
    given = dict(zip(axes, indices, strict=True))
    cells = (
        checked_indices(given[axis], extents[axis]).squeeze(free)
        if axis in given
        else np.arange(counts[axis]).reshape([-1 if other == axis else 1 for other in bound])
        for axis in bound
    )
    return [*bound, *free], tuple(cells)


def _average(target: Array, places: tuple[Array, ...], updates: Array) -> None:
    """Replaces each cell by the mean of itself and its updates. Integers round down.

    It divides before it adds, so that no sum overflows.
    """
    wide = {"f": FLOAT64, "i": INT64, "u": np.dtype(np.uint64)}[kind(target.dtype)]
    counts = np.ones(target.shape[: len(places)] + (1,) * (target.ndim - len(places)), wide)
    np.add.at(counts, places, wide.type(1))
    if wide == FLOAT64:
        total = target.astype(wide) / counts
        np.add.at(total, places, updates.astype(wide) / counts[places])
    else:
        total, rest = np.divmod(target.astype(wide), counts)
        quotients, remainders = np.divmod(updates.astype(wide), counts[places])
        np.add.at(total, places, quotients)
        np.add.at(rest, places, remainders)
        total += rest // counts
    target[...] = total
