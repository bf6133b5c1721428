"""The coarser levels of a pyramid. Each is made from the one before, a tile at a time."""

from math import isnan
from pathlib import Path

import numpy as np

from tilert.storage.boxes import whole
from tilert.storage.chunked import chunks_under
from tilert.storage.halving import halved
from tilert.storage.metadata import Metadata
from tilert.storage.tiff.layout import TILE
from tilert.storage.tiff.tiles import TileArray

Level = tuple[TileArray, TileArray | None]
"""The cells at one size, and their mask if they have one."""


def pyramid(finest: Level, folder: Path, metadata: Metadata) -> list[Level]:
    """Levels of half the size each, down to one that fits a tile. Even a small image gets one."""
    levels = [finest]
    while True:
        cells, mask = levels[-1]
        if max(cells.layout.height, cells.layout.width) <= (TILE if len(levels) > 1 else 1):
            return levels
        coarse = _next_level(cells, folder / f"cells-{len(levels)}", metadata, mask)
        levels.append(
            (coarse, mask and _next_level(mask, folder / f"mask-{len(levels)}", metadata))
        )


def has_missing_nans(metadata: Metadata, cells: TileArray) -> bool:
    return cells.dtype.kind == "f" and metadata.nodata is not None and isnan(metadata.nodata)


def _next_level(
    fine: TileArray, folder: Path, metadata: Metadata, mask: TileArray | None = None
) -> TileArray:
    coarse = TileArray(folder, fine.layout.halved(), is_mask=fine.is_mask)
    y = len(fine.layout.outer)
    for _, box in chunks_under(whole(coarse.shape), coarse.chunks, coarse.shape):
        area = tuple(slice(2 * cut.start, 2 * cut.stop) for cut in box[y : y + 2])
        block = fine[*box[:y], *area, *box[y + 2 :]]
        pixels = block.reshape(*block.shape[y : y + 2], -1)
        if metadata.is_labels or fine.is_mask:
            coarser = pixels[::2, ::2]
        else:
            is_valid = None if mask is None else mask[area][..., None] != 0
            if has_missing_nans(metadata, fine):
                is_valid = ~np.isnan(pixels) & (True if is_valid is None else is_valid)
            coarser = halved(pixels, 0, is_valid)
        coarse[box] = coarser if fine.layout.has_samples else coarser[..., 0]
    return coarse
