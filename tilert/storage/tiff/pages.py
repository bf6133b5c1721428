"""The cells of a TIFF's series: mapped if they are one uncompressed run, else decoded in pieces."""

from contextlib import closing, nullcontext
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from tilert.dtypes import BOOL
from tilert.errors import InputError
from tilert.region import Array, Shape
from tilert.storage.arrays import check_type
from tilert.storage.faults import failing_to, warn_if_notable
from tilert.storage.mapping import map_array
from tilert.storage.piecewise import PIECE_BYTES, PIECE_COPIES, Pieces, Source, boxes
from tilert.storage.tiff import series


def cells(path: Path, stacks: list[Any], *, as_picture: bool) -> Array | Source:
    """`stacks` are the file's main series. A picture is (height, width, channels)."""
    first = stacks[0]
    check_type(first.dtype)
    planes, _, height, width, samples = first.keyframe.shaped
    shape = tuple(first.shape) if len(stacks) == 1 else (len(stacks), *first.shape)
    if as_picture:
        shape = height, width, planes * samples
    planes_last = as_picture and planes > 1
    is_here = not first.is_multifile and first.keyframe.parent is first.parent
    if len(stacks) > 1 or not is_here or first.dataoffset is None or first.dtype == BOOL:
        return _Pages(path, stacks, shape, planes_last=planes_last)
    stored = np.dtype(first.parent.byteorder + first.dtype.char)
    if first.dataoffset + prod(shape) * stored.itemsize > path.stat().st_size:
        raise ValueError("its pixels end early")
    mapped = map_array(path, stored, first.dataoffset, shape)
    return np.moveaxis(mapped.reshape(planes, height, width), 0, -1) if planes_last else mapped


class _Pages(Source):
    """Its pieces are boxes of (pages, planes, depth, height, width, samples).

    For a picture that is stored as separate planes, those come last, as its channels.
    """

    path: Path

    def __init__(self, path: Path, stacks: list[Any], shape: Shape, *, planes_last: bool) -> None:
        page = stacks[0].keyframe
        sizes = (*page.shaped[1:], page.shaped[0]) if planes_last else page.shaped
        super().__init__(shape, stacks[0].dtype, (prod(shape) // prod(sizes), *sizes))
        self.path, self._planes_last = path, planes_last
        owners = dict.fromkeys(other.parent for other in self._pages(stacks))
        others = (Path(x.filehandle.path) for x in owners if x is not stacks[0].parent)
        self.other_files = tuple(others)
        warn_if_notable(
            0 if page.is_final else prod(page.chunks) * self.dtype.itemsize,
            f"{path} has strips or tiles of shape {page.chunks}, and each is decoded whole, "
            "outside the memory limit; save it in small tiles",
        )

    def pieces(self) -> Pieces:
        with failing_to("read", self.path), series.opened(self.path) as file:
            for number, page in enumerate(self._pages(series.main_series(file))):
                for box, piece in segments(page):
                    if self._planes_last:
                        box, piece = (*box[1:], box[0]), np.moveaxis(piece, 0, -1)
                    yield (slice(number, number + 1), *box), piece

    def _pages(self, stacks: list[Any]) -> list[Any]:
        pages = [page for stack in stacks for page in stack]
        if None in pages or len(pages) != self._stored_shape[0]:
            raise InputError("some of its pages are missing")
        return pages


def segments(page: Any) -> Pieces:
    """Boxes of a page's (planes, depth, height, width, samples), each with its cells."""
    handle = page.parent.filehandle
    # tifffile leaves the further files of an OME-TIFF closed, since there may be thousands.
    with closing(handle) if handle.closed else nullcontext():
        handle.open()
        yield from _rows(page) if _is_read_in_rows(page) else _decoded(page)


def _is_read_in_rows(page: Any) -> bool:
    """Whether the page is one run of uncompressed cells, so that its strips can be of any size."""
    offsets, counts = page.dataoffsets, page.databytecounts
    is_one_run = all(x + n == y for x, n, y in zip(offsets, counts, offsets[1:], strict=False))
    return bool(page.is_final and is_one_run and sum(counts) >= page.keyframe.nbytes)


def _rows(page: Any) -> Pieces:
    key, handle = page.keyframe, page.parent.filehandle
    stored = np.dtype(page.parent.byteorder + key.dtype.char)
    handle.seek(page.dataoffsets[0])
    for box in boxes(key.shaped, stored.itemsize):
        shape = [cut.stop - cut.start for cut in box]
        yield box, np.frombuffer(handle.read(prod(shape) * stored.itemsize), stored).reshape(shape)


def _decoded(page: Any) -> Pieces:
    """Tiles or strips, without what lies beyond the edge. A file may leave out blank ones."""
    key = page.keyframe
    for data, corner, sizes in page.segments(maxworkers=1, buffersize=PIECE_BYTES // PIECE_COPIES):
        edges = zip(corner, (1, *sizes), key.shaped, strict=True)
        box = tuple(slice(start, min(start + size, end)) for start, size, end in edges)
        if data is None:
            yield box, np.full((1,) * len(box), key.nodata, key.dtype)
        else:
            yield box, data[None][tuple(slice(cut.stop - cut.start) for cut in box)]
