"""Makes the coarser levels of an image, each half as high and half as wide as the one before."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tilert.region import Array, Shape, ceil_div
from tilert.storage.atomic import uninterrupted
from tilert.storage.boxes import whole
from tilert.storage.chunked import chunks_under
from tilert.storage.zarrs.nodes import import_zarr

COARSEST_SIDE = 512
"""A pyramid ends with the first level that has no longer side, which a viewer loads at once."""


def level_count(shape: Shape) -> int:
    """The number of levels, the finest among them. It is at least 2, unless the plane is a dot."""
    side = max(shape[-2:])
    return max((ceil_div(side, COARSEST_SIDE) - 1).bit_length() + 1, 2) if side > 1 else 1


def write_halved(finer: Any, folder: Path, is_nearest: bool) -> Any:
    """Writes the level after `finer` over whatever is in `folder`, a chunk at a time."""
    shape = (*finer.shape[:-2], *(ceil_div(size, 2) for size in finer.shape[-2:]))
    chunks = tuple(max(min(pair), 1) for pair in zip(finer.chunks, shape, strict=True))
    create = partial(
        import_zarr().create_array,
        folder,
        shape=shape,
        dtype=finer.dtype,
        chunks=chunks,
        dimension_names=finer.metadata.dimension_names,
        overwrite=True,
    )
    level = uninterrupted(create)
    for _, box in chunks_under(whole(shape), chunks, shape):
        cells = finer[*box[:-2], *(slice(2 * x.start, 2 * x.stop) for x in box[-2:])]
        halved = cells[..., ::2, ::2] if is_nearest else _means(cells)
        uninterrupted(partial(level.__setitem__, box, halved))
    return level


def _means(cells: Array) -> Array:
    """The mean of each 2x2 cells, or of those that there are at an odd edge. NaNs do not count."""
    odd = [(0, 0)] * (cells.ndim - 2) + [(0, size % 2) for size in cells.shape[-2:]]
    even: Any = np.pad(cells, odd, "edge") if any(after for _, after in odd) else cells
    corners = [even[..., y::2, x::2] for y in (0, 1) for x in (0, 1)]
    if cells.dtype.kind in "iu":
        # Quarters and remainders are summed apart, which is exact and cannot overflow.
        means: Any = sum(x >> 2 for x in corners) + ((sum(x & 3 for x in corners) + 2) >> 2)
    else:
        wide = np.promote_types(cells.dtype, np.float32)
        counts = sum((~np.isnan(x)).astype(np.uint8) for x in corners)
        with np.errstate(all="ignore"):
            means = sum(np.where(np.isnan(x), 0, x).astype(wide) / counts for x in corners)
    return np.asarray(means, cells.dtype)
