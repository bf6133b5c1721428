"""Makes one level of an image pyramid from the finer one."""

from typing import Any

import numpy as np

from tilert.region import Array


def halved(cells: Array, y: int, is_valid: Array | None = None) -> Array:
    """The mean of the valid cells in each square of four, or its first cell if none is valid.

    `y` is the axis of rows, and the columns follow it. `is_valid` broadcasts along the other axes.
    A square at an odd edge has fewer cells. The mean of integers is exact, and halves round up.
    """
    corners = _corners(cells, y)
    if cells.dtype.kind not in "iu":
        corners = [x.astype(np.promote_types(x.dtype, np.float32)) for x in corners]
    first = corners[0]
    counts = np.full(1, 4, first.dtype)  # NumPy 1 would halve a scalar of uint64 as a float.
    if is_valid is not None:
        masks = _corners(is_valid, y)
        found: Any = sum(mask.astype(first.dtype) for mask in masks)
        corners = [np.where(mask, x, 0) for mask, x in zip(masks, corners, strict=True)]
        corners[0], counts = np.where(found == 0, first, corners[0]), np.maximum(found, 1)
    # Each cell is divided before it is added, so that no sum overflows.
    if cells.dtype.kind not in "iu":
        with np.errstate(all="ignore"):
            return np.asarray(sum(x / counts for x in corners), cells.dtype)
    shares = [x // counts for x in corners]
    rest = sum(x - share * counts for x, share in zip(corners, shares, strict=True))
    return np.asarray(sum(shares) + (rest + counts // 2) // counts, cells.dtype)


def _corners(cells: Array, y: int) -> list[Array]:
    """The four cells of each square. An odd last row or column is repeated."""
    odd = [(0, size % 2 if axis in (y, y + 1) else 0) for axis, size in enumerate(cells.shape)]
    even = np.pad(cells, odd, "edge") if any(after for _, after in odd) else cells
    return [even[*[slice(None)] * y, row::2, column::2] for row in (0, 1) for column in (0, 1)]
