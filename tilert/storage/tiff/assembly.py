"""Puts encoded tiles into a TIFF file, through tifffile."""

import os
from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from tilert.storage.tiff.tiles import TileArray


class Image(NamedTuple):
    """Pages of one size: the result's or its mask's, at one level of the pyramid."""

    tiles: TileArray
    options: dict[str, Any]
    """Further arguments for `tifffile.TiffWriter.write`."""


def assemble(path: Path, images: Sequence[Image], *, is_big: bool, is_ome: bool) -> None:
    """Images of one page each are laid out as a cloud-optimised GeoTIFF is.

    Such a file starts with all page headers, so that a reader gets them with one request. The tiles
    follow from the last image to the first, which is from coarse to fine.
    """
    import tifffile

    is_nested = any(image.options.get("subifds") for image in images)
    has_headers_first = len(images) > 1 and not is_nested
    has_headers_first &= all(prod(image.tiles.layout.pages) == 1 for image in images)
    with tifffile.TiffWriter(path, mode="x", bigtiff=is_big, ome=is_ome) as writer:
        for tiles, options in images:
            layout = tiles.layout
            blanks = (b"" for _ in range(prod(layout.grid)))
            arguments: dict[str, Any] = {"metadata": None, **options}
            writer.write(
                blanks if has_headers_first else tiles.encoded_tiles(),
                shape=(*layout.pages, *layout.page_shape),
                dtype=bool if tiles.is_mask else layout.dtype,
                tile=layout.tile,
                compression="zlib",
                **arguments,
            )
    if has_headers_first:
        with tifffile.TiffFile(path, mode="r+") as file:
            for page, image in reversed(list(zip(file.pages, images, strict=True))):
                _append_tiles(file.filehandle, page, image.tiles)


def _append_tiles(handle: Any, page: Any, tiles: TileArray) -> None:
    """Writes a page's tiles at the end of the file, and enters them in the page's header."""
    offsets, counts = [], []
    handle.seek(0, os.SEEK_END)
    for data in tiles.encoded_tiles():
        offsets.append(handle.tell())
        counts.append(handle.write(data))
    page.tags["TileOffsets"].overwrite(offsets)
    page.tags["TileByteCounts"].overwrite(counts)
