"""Where the cells of one page lie in its file, and how they are decoded.

A segment is a tile or a strip. Boxes here have the five axes that tifffile gives every page:
(planes, depth, height, width, samples).
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tilert.dtypes import DType
from tilert.region import Array, Shape, ceil_div
from tilert.storage import boxes
from tilert.storage.boxes import Box
from tilert.storage.chunked import chunks_under
from tilert.storage.tiff.tags import nodata_of
from tilert.storage.urls import Location

ROWS_BYTES = 256 << 10
"""An uncompressed strip may be of any size, so it is read in runs of rows of up to this many
bytes."""


class Segment(NamedTuple):
    place: Location
    offset: int
    nbytes: int
    """It is 0 for a blank segment that the file leaves out."""
    box: Box
    """The part of the page that it holds."""
    decode: Callable[[bytes], Array]
    """Gives the cells of `box` from the stored bytes."""


class CodedPage:
    """A page whose segments tifffile decodes, each as a whole."""

    def __init__(self, place: Location, page: Any) -> None:
        key = page.keyframe
        self.place, self._shape, self._dtype = place, key.shaped, key.dtype
        rows = (1, key.rowsperstrip, key.imagewidth)
        sizes = (key.tiledepth, key.tilelength, key.tilewidth) if key.is_tiled else rows
        self.chunks: Shape = (1, *sizes, key.shaped[-1])
        self._grid = tuple(map(ceil_div, key.shaped, self.chunks))
        self._offsets, self._counts = _tables(page, self._grid)
        self._decode = partial(key.decode, jpegtables=page.jpegtables, jpegheader=key.jpegheader)
        self._blank = nodata_of(key.tags.valueof, key.dtype) or 0

    def segments(self, box: Box) -> Iterator[Segment]:
        for index, own in chunks_under(box, self.chunks, self._shape):
            offset, count = int(self._offsets[index]), int(self._counts[index])
            decode = partial(self._cells, index, boxes.sizes(own))
            yield Segment(self.place, offset, count if offset else 0, own, decode)

    def _cells(self, index: Shape, shape: Shape, data: bytes) -> Array:
        if not data:
            return np.broadcast_to(np.array(self._blank, self._dtype), shape)
        cells: Array = self._decode(data, int(np.ravel_multi_index(index, self._grid)))[0]
        return cells[None][tuple(map(slice, shape))]


class PlainPage:
    """A page of uncompressed strips, of which any rows can be read on their own."""

    def __init__(self, place: Location, key: Any, offsets: Array, strip_rows: int) -> None:
        """`offsets` has the start of each strip, by (plane, depth, strip)."""
        self.place, self._offsets, self._strip_rows = place, offsets, strip_rows
        self._dtype: DType = np.dtype(key.parent.byteorder + key.dtype.char)
        self._row: Shape = key.shaped[3:]
        self._row_bytes = prod(self._row) * self._dtype.itemsize
        rows = min(max(ROWS_BYTES // self._row_bytes, 1), strip_rows)
        self.chunks: Shape = (1, 1, rows, *self._row)

    def segments(self, box: Box) -> Iterator[Segment]:
        for plane, depth in product(*(range(cut.start, cut.stop) for cut in box[:2])):
            top = box[2].start
            while top < box[2].stop:
                strip, row = divmod(top, self._strip_rows)
                rows = min(self.chunks[2], self._strip_rows - row, box[2].stop - top)
                offset = int(self._offsets[plane, depth, strip]) + row * self._row_bytes
                corner, sizes = (plane, depth, top, 0, 0), (1, 1, rows, *self._row)
                own = tuple(slice(at, at + n) for at, n in zip(corner, sizes, strict=True))
                yield Segment(self.place, offset, rows * self._row_bytes, own, self._cells)
                top += rows

    def _cells(self, data: bytes) -> Array:
        return np.frombuffer(data, self._dtype).reshape(1, 1, -1, *self._row)


Page = CodedPage | PlainPage


def run_at(place: Location, key: Any, offset: int) -> PlainPage:
    """A page like `key` whose cells are one uncompressed run, from `offset` on."""
    planes, depth, height = key.shaped[:3]
    starts = offset + np.arange(planes * depth, dtype=np.int64) * (key.nbytes // (planes * depth))
    return PlainPage(place, key, starts.reshape(planes, depth, 1), height)


def indexed(place: Location, page: Any) -> Page:
    """What is needed to read a page of tifffile's once its file is closed."""
    key, offsets, counts = page.keyframe, page.dataoffsets, page.databytecounts
    if min((*offsets, *counts), default=0) < 0:
        raise ValueError("a tile or strip has a negative offset or length")
    is_one_run = all(x + n == y for x, n, y in zip(offsets, counts, offsets[1:], strict=False))
    if key.is_final and is_one_run and sum(counts) >= key.nbytes:
        return run_at(place, key, offsets[0])
    is_plain = (key.compression, key.predictor, key.fillorder) == (1, 1, 1)
    if is_plain and key.bitspersample == 8 * key.dtype.itemsize and not key.is_tiled:
        planes, depth, height, width, samples = key.shaped
        # The tables come first, since they refuse a height that the file has no strips for.
        starts, sizes = _tables(page, (planes, depth, len(range(0, height, key.rowsperstrip))))
        rows = np.minimum(height - np.arange(0, height, key.rowsperstrip), key.rowsperstrip)
        if starts.all() and (sizes >= rows * width * samples * key.dtype.itemsize).all():
            return PlainPage(place, key, starts, key.rowsperstrip)
    return CodedPage(place, page)


def _tables(page: Any, grid: Shape) -> tuple[Any, Any]:
    """The offsets and the byte counts of a page's segments, each in the shape of their grid."""
    count, tables = prod(grid), (page.dataoffsets, page.databytecounts)
    if (listed := min(map(len, tables))) < count:
        raise ValueError(f"a page lists {listed} of its {count} tiles or strips")
    offsets, counts = (np.array(table[:count], np.int64).reshape(grid) for table in tables)
    return offsets, counts
