"""The cells of a TIFF's series: mapped if they are one uncompressed run, else a chunked array."""

from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from tilert.dtypes import BOOL, DType
from tilert.errors import InputError
from tilert.region import Array, Shape
from tilert.storage.arrays import check_type
from tilert.storage.boxes import Box, bounded, sizes, within
from tilert.storage.chunked import Chunks
from tilert.storage.faults import warn_if_notable
from tilert.storage.mapping import map_array
from tilert.storage.piecewise import Source
from tilert.storage.tiff import segments, series
from tilert.storage.tiff.fetching import Fetcher
from tilert.storage.tiff.segments import Page
from tilert.storage.urls import Location


def cells(place: Location, stacks: list[Any]) -> Array | Source:
    """`stacks` are the file's main series."""
    first, shape = stacks[0], series.shape_of(stacks)
    check_type(first.dtype)
    if isinstance(place, Path) and (offset := _start_of_run(stacks)):
        stored = np.dtype(first.parent.byteorder + first.dtype.char)
        if offset + prod(shape) * stored.itemsize > place.stat().st_size:
            raise ValueError("its pixels end early")
        return map_array(place, stored, offset, shape)
    array = PageArray(place, stacks)
    warn_if_notable(
        prod(array.chunks) * array.dtype.itemsize,
        f"{place} has strips or tiles of shape {first.keyframe.chunks}, and each is decoded whole, "
        "outside the memory limit; save it in small tiles",
    )
    source = Chunks(array, place)
    source.other_files = array.other_files()
    return source


def mask(place: Location, stacks: list[Any]) -> Source:
    """`stacks` are the file's series of masks, which hold one page."""
    return Chunks(PageArray(place, stacks, is_mask=True), place)


class PageArray:
    """The pages of a file as a portable chunked array, in the shape that they were saved in.

    A copy that comes out of a pickle parses the file at its first read, and keeps only the places
    of the segments and their decoder.
    """

    is_portable = True

    def __init__(self, place: Location, stacks: list[Any], *, is_mask: bool = False) -> None:
        self._place = place.absolute() if isinstance(place, Path) else place
        self._is_mask, self._fetcher = is_mask, Fetcher()
        self.shape: Shape = stacks[0].keyframe.shape if is_mask else series.shape_of(stacks)
        self.dtype: DType = stacks[0].dtype
        self._page_shape: Shape = stacks[0].keyframe.shaped
        self._axes = series.page_axes(self.shape, self._page_shape)
        self._pages: list[Page] | None = self._indexed(stacks)
        chunks = dict(zip(self._axes, self._pages[0].chunks, strict=True))
        self.chunks = tuple(min(chunks.get(axis, 1), n) for axis, n in enumerate(self.shape))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pages": None, "_fetcher": Fetcher()}

    def other_files(self) -> tuple[Path, ...]:
        places = dict.fromkeys(page.place for page in self._parsed())
        return tuple(x for x in places if isinstance(x, Path) and x != self._place)

    def __getitem__(self, box: Box) -> Array:
        box = bounded(box, self.shape)
        if not all(shape := sizes(box)):
            return np.empty(shape, self.dtype)
        numbers = [0]
        for axis, (cut, size) in enumerate(zip(box, self.shape, strict=True)):
            if axis not in self._axes:
                numbers = [n * size + at for n in numbers for at in range(cut.start, cut.stop)]
        in_page = tuple(slice(0, 1) if axis is None else box[axis] for axis in self._axes)
        return self._read(numbers, in_page).reshape(shape)

    def _read(self, numbers: list[int], box: Box) -> Array:
        """The same box of several pages."""
        pages = self._parsed()
        cells = np.empty((len(numbers), *sizes(box)), self.dtype)
        wanted = [(at, x) for at, number in enumerate(numbers) for x in pages[number].segments(box)]
        for position, data in self._fetcher.fetch([segment for _, segment in wanted]):
            at, segment = wanted[position]
            cells[at][within(segment.box, box)] = segment.decode(data)[within(box, segment.box)]
        return cells

    def _parsed(self) -> list[Page]:
        if self._pages is None:
            with series.opened(self._place) as file:
                stacks = (series.mask_series if self._is_mask else series.main_series)(file)
                found = [(x.keyframe.shaped, x.dtype) for x in stacks[:1]]
                if found != [(self._page_shape, self.dtype)]:
                    raise InputError("it changed while it was read; run again once it is written")
                self._pages = self._indexed(stacks)
        return self._pages

    def _indexed(self, stacks: list[Any]) -> list[Page]:
        key, count = stacks[0].keyframe, prod(self.shape) // prod(self._page_shape)
        if start := _start_of_run(stacks):  # Such a file may have a header for its first page only.
            return [segments.run_at(self._place, key, start + n * key.nbytes) for n in range(count)]
        pages = [page for stack in stacks for page in stack]
        if None in pages or len(pages) != count:
            raise InputError("some of its pages are missing")
        indexed = []
        for page in pages:
            is_here = page.parent is stacks[0].parent
            with series.reopened(page.keyframe):
                place = self._place if is_here else Path(page.parent.filehandle.path)
                indexed.append(segments.indexed(place, page))
        return indexed


def _start_of_run(stacks: list[Any]) -> int | None:
    """The offset of the cells, if they are one uncompressed run in the opened file."""
    first = stacks[0]
    is_here = not first.is_multifile and first.keyframe.parent is first.parent
    return first.dataoffset if len(stacks) == 1 and is_here and first.dtype != BOOL else None
