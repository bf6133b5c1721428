"""Makes the coarser levels of an image, each half as high and half as wide as the one before."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tilert.region import Shape, ceil_div
from tilert.storage.atomic import uninterrupted
from tilert.storage.boxes import whole
from tilert.storage.chunked import chunks_under
from tilert.storage.halving import halved
from tilert.storage.zarrs.nodes import import_zarr

COARSEST_SIDE = 512
"""A pyramid ends with the first level that has no longer side, which a viewer loads at once."""


def level_count(shape: Shape) -> int:
    """The number of levels, the finest among them. It is at least 2, unless the plane is a dot."""
    side = max(shape[-2:])
    return max((ceil_div(side, COARSEST_SIDE) - 1).bit_length() + 1, 2) if side > 1 else 1


def write_halved(finer: Any, folder: Path, is_nearest: bool) -> Any:
    """Writes the level after `finer` over whatever is in `folder`, a chunk at a time.

    NaNs do not count in a mean.
    """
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
    level, has_nans = uninterrupted(create), finer.dtype.kind in "fc"
    for _, box in chunks_under(whole(shape), chunks, shape):
        cells = finer[*box[:-2], *(slice(2 * x.start, 2 * x.stop) for x in box[-2:])]
        if is_nearest:
            coarse = cells[..., ::2, ::2]
        else:
            coarse = halved(cells, cells.ndim - 2, ~np.isnan(cells) if has_nans else None)
        uninterrupted(partial(level.__setitem__, box, coarse))
    return level
