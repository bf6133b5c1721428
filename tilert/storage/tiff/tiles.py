"""A result on its way to a TIFF file: a portable chunked array whose chunks are encoded tiles."""

from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from tilert.dtypes import UINT8
from tilert.region import Array, Shape
from tilert.storage.boxes import Box, bounded, sizes, within
from tilert.storage.chunked import chunks_under
from tilert.storage.tiff.layout import Layout
from tilert.storage.tiff.spool import Spool

BATCH_BYTES = 1 << 20
"""Encoded tiles are held until they come to this size, and are then written together."""
_DEFLATE = 8
"""The value of the Compression tag."""


class TileArray:
    """Its tiles are deflated as the file will hold them. A mask's have one bit for each pixel."""

    is_portable = True

    def __init__(self, folder: Path, layout: Layout, *, is_mask: bool = False) -> None:
        """Makes the folder that holds the tiles."""
        self.layout, self.is_mask = layout, is_mask
        self.shape, self.dtype, self.chunks = layout.shape, layout.dtype, layout.chunks
        self._spool = Spool.create(folder, prod(layout.grid))
        self._tile: Shape = layout._replace(
            outer=(1,) * len(layout.outer), height=layout.tile[0], width=layout.tile[1]
        ).shape

    def __setitem__(self, box: Box, cells: Array) -> None:
        box = bounded(box, self.shape)
        cells = np.broadcast_to(cells, sizes(box))
        batch, nbytes = {}, 0
        for number, own in self._tiles_under(box):
            part = cells[within(own, box)]
            if part.shape != sizes(own):
                raise ValueError(f"{box} is not made of whole tiles of shape {self.chunks}")
            batch[number] = self._encoded(part)
            if (nbytes := nbytes + len(batch[number])) >= BATCH_BYTES:
                self._spool.put(batch)
                batch, nbytes = {}, 0
        self._spool.put(batch)

    def __getitem__(self, box: Box) -> Array:
        box = bounded(box, self.shape)
        cells = np.empty(sizes(box), self.dtype)
        for number, own in self._tiles_under(box):
            cells[within(own, box)] = self._decoded(self._spool.get(number))[within(box, own)]
        return cells

    def encoded_tiles(self) -> Iterator[bytes]:
        """All tiles, in the order of a file. Raises at one that was never written."""
        return (self._spool.get(number) for number in range(prod(self.layout.grid)))

    def _tiles_under(self, box: Box) -> Iterator[tuple[int, Box]]:
        grid = self.layout.grid
        for index, own in chunks_under(box, self.chunks, self.shape):
            yield int(np.ravel_multi_index(index, grid)), own

    def _encoded(self, cells: Array) -> bytes:
        tile = np.zeros(self._tile, self.dtype)
        tile[tuple(map(slice, cells.shape))] = cells
        data = (np.packbits(tile) if self.is_mask else tile).tobytes()
        return bytes(_codecs().COMPRESSORS[_DEFLATE](data, level=1))

    def _decoded(self, data: bytes) -> Array:
        cells: Array = np.frombuffer(_codecs().DECOMPRESSORS[_DEFLATE](data), UINT8)
        cells = np.unpackbits(cells) if self.is_mask else cells.view(self.dtype)
        return cells.reshape(self._tile)


def _codecs() -> Any:
    """tifffile's tables of codecs. Its deflate is that of imagecodecs, or else the slower zlib."""
    import tifffile

    return tifffile.TIFF
