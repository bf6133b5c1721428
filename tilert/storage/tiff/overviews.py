"""The coarser levels of a pyramid. Each is made from the one before, a tile at a time."""

from math import isnan
from pathlib import Path
from typing import Any

import numpy as np

from tilert.region import Array
from tilert.storage.boxes import whole
from tilert.storage.chunked import chunks_under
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
        coarse = _halved(cells, folder / f"cells-{len(levels)}", metadata, mask)
        levels.append((coarse, mask and _halved(mask, folder / f"mask-{len(levels)}", metadata)))


def has_missing_nans(metadata: Metadata, cells: TileArray) -> bool:
    return cells.dtype.kind == "f" and metadata.nodata is not None and isnan(metadata.nodata)


def _halved(
    fine: TileArray, folder: Path, metadata: Metadata, mask: TileArray | None = None
) -> TileArray:
    coarse = TileArray(folder, fine.layout.halved(), is_mask=fine.is_mask)
    y = len(fine.layout.outer)
    for _, box in chunks_under(whole(coarse.shape), coarse.chunks, coarse.shape):
        area = tuple(slice(2 * cut.start, 2 * cut.stop) for cut in box[y : y + 2])
        block = fine[*box[:y], *area, *box[y + 2 :]]
        pixels = block.reshape(*block.shape[y : y + 2], -1)
        if metadata.is_labels or fine.is_mask:
            halved = pixels[::2, ::2]
        else:
            is_valid = None if mask is None else mask[area][..., None] != 0
            if has_missing_nans(metadata, fine):
                is_valid = ~np.isnan(pixels) & (True if is_valid is None else is_valid)
            halved = _mean(pixels, is_valid)
        coarse[box] = halved if fine.layout.has_samples else halved[..., 0]
    return coarse


def _mean(pixels: Array, is_valid: Array | None) -> Array:
    """The mean of the valid pixels in each square of four, or its first pixel if none is valid."""
    wide = np.dtype(np.float32 if pixels.itemsize <= 2 else np.float64)
    with np.errstate(all="ignore"):
        if is_valid is None:
            mean = _quartered_sum(pixels, wide)
        else:
            share = _quartered_sum(is_valid, wide)
            mean = _quartered_sum(np.where(is_valid, pixels, 0), wide) / share
            mean = np.where(share > 0, mean, pixels[::2, ::2])
    if pixels.dtype.kind != "f":
        # The largest integers of 64 bits round up to a float that their type cannot hold.
        mean = np.minimum(np.rint(mean), np.nextafter(np.iinfo(pixels.dtype).max + 1.0, 0))
    result: Array = mean.astype(pixels.dtype)
    return result


def _quartered_sum(pixels: Array, dtype: Any) -> Any:
    """A quarter of the sum over each square of four. An odd last row or column counts twice."""
    odd = [(0, pixels.shape[0] % 2), (0, pixels.shape[1] % 2), (0, 0)]
    quarters = np.multiply(np.pad(pixels, odd, "edge"), 0.25, dtype=dtype)
    rows = quarters[::2] + quarters[1::2]
    return rows[:, ::2] + rows[:, 1::2]
