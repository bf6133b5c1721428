"""TIFF and BigTIFF through tifffile, a tile or a strip at a time.

A picture that needs more than decoding (a palette, CMYK, a turn) is left to Pillow, which holds
it whole. So is any picture if tifffile is not installed, or lacks its codec.
"""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from tilert.dtypes import BOOL, UINT8, DType, kind, type_name
from tilert.errors import InputError
from tilert.region import Array, Shape
from tilert.storage import images
from tilert.storage.arrays import check_type, saved_type
from tilert.storage.atomic import Draft
from tilert.storage.faults import EXTRA, failing_to
from tilert.storage.piecewise import PIECE_BYTES, PIECE_COPIES, Box, Sink, Source

SUFFIXES = (".tif", ".tiff", ".btf")
TILE = 256
BIG_BYTES = 1 << 31
"""More is written as BigTIFF. The classic format ends at 4 GiB, and edge tiles are padded."""
NOTABLE_BYTES = 64 << 20
"""A picture of this size that has to be held whole is worth a warning."""

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ASIDES = ("Thumbnail", "Label", "Macro", "Map", "Overview")
"""What slide scanners add to a file, beside the slide."""


def has_tifffile() -> bool:
    return find_spec("tifffile") is not None


def read(path: Path, *, as_picture: bool) -> Array | Source | None:
    """In the shape that it was saved in, at its finest level.

    `as_picture` asks for (height, width, channels), or None if the file is no single picture.
    """
    with path.open("rb") as file:
        is_tiff = file.read(4) in _SIGNATURES
    if is_tiff and has_tifffile():
        with _opened(path) as file:
            stacks = _stacks(file)
            page, count = stacks[0].keyframe, sum(map(len, stacks))
            is_picture = count == page.imagedepth == 1 and page.samplesperpixel <= 4
            if not (obstacle := _obstacle(page, is_picture=is_picture)):
                if as_picture and not is_picture:
                    return None
                return _cells(path, stacks, as_picture=as_picture)
            if not is_picture:
                raise InputError(obstacle)
    else:
        obstacle = f"it can be read piece by piece after {EXTRA}"
    try:
        pixels = images.read(path)
    except InputError as error:
        raise InputError(f"{error} ({obstacle})" if is_tiff else str(error)) from error
    if pixels.nbytes >= NOTABLE_BYTES:
        warnings.warn(f"{path} is held whole in memory: {obstacle}", RuntimeWarning, 2)
    return pixels if as_picture else images.as_saved(pixels)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """tifffile only logs that pages are lost, and carries on with the rest."""
    import tifffile

    def refuse(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR and "TiffTag" not in record.getMessage():
            faults.append(record.getMessage())
        return False

    faults: list[str] = []
    logger = logging.getLogger("tifffile")
    logger.addFilter(refuse)
    try:
        with tifffile.TiffFile(path) as file:
            if not file.series or not len(file.pages) or faults:
                raise ValueError(faults[0] if faults else "it has no pages")
            yield file
    finally:
        logger.removeFilter(refuse)


def _stacks(file: Any) -> list[Any]:
    """The series of pages that make the array. There are several if pages were added one by one."""
    first, *others = file.series
    if first.kind == "generic":  # there, tifffile takes any page of half the size for a level
        others += first.levels[1:]
    others = [x for x in others if not x.keyframe.is_reduced and x.name not in _ASIDES]
    if any((x.shape, x.dtype) != (first.shape, first.dtype) for x in others):
        raise InputError("its pages differ in size or type; save those that you want on their own")
    return [first, *others]


def _obstacle(page: Any, *, is_picture: bool) -> str:
    """Why its samples cannot be taken as tifffile gives them, if so."""
    import tifffile

    colours = getattr(page.photometric, "name", "unknown")
    if colours == "YCBCR" and getattr(page.compression, "name", "") == "JPEG":
        colours = "RGB"
    if colours not in ("MINISBLACK", "RGB") or (is_picture and page.bitspersample < 8):
        return f"its colours are {colours} of {page.bitspersample} bits; save it as grey or RGB"
    if page.tags.valueof("Orientation", 1) != 1:
        return "it is stored turned or mirrored; save it upright"
    is_plain = page.predictor in (1, 2) and page.bitspersample in (1, 8, 16, 32, 64)
    if page.compression in tifffile.TIFF.DECOMPRESSORS and (is_plain or find_spec("imagecodecs")):
        return ""
    codec = getattr(page.compression, "name", page.compression)
    return f"its coding ({codec}) is read piece by piece only after pip install imagecodecs"


def _cells(path: Path, stacks: list[Any], *, as_picture: bool) -> Array | Source:
    first, page = stacks[0], stacks[0].keyframe
    check_type(first.dtype)
    planes, _, height, width, samples = page.shaped
    shape = tuple(first.shape) if len(stacks) == 1 else (len(stacks), *first.shape)
    if as_picture:
        shape = height, width, planes * samples
    if len(stacks) > 1 or first.dataoffset is None or first.dtype == BOOL:
        return _Pages(path, shape, first.dtype, page.shaped, planes_last=as_picture)
    stored = np.dtype(first.parent.byteorder + first.dtype.char)
    if first.dataoffset + prod(shape) * stored.itemsize > path.stat().st_size:
        raise ValueError("its pixels end early")
    cells: Array = np.memmap(path, stored, "r", first.dataoffset, shape)
    if as_picture and planes > 1:
        return np.moveaxis(cells.reshape(planes, height, width), 0, -1)
    return cells


class _Pages(Source):
    path: Path

    def __init__(
        self, path: Path, shape: Shape, dtype: DType, page: Shape, *, planes_last: bool
    ) -> None:
        """A page is (planes, depth, height, width, samples)."""
        self.path, self._planes_last = path, planes_last
        stored = (*page[1:], page[0]) if planes_last else page
        super().__init__(shape, dtype, (prod(shape) // prod(page), *stored))

    def pieces(self) -> Iterator[tuple[Box, Array]]:
        with failing_to("read", self.path), _opened(self.path) as file:
            pages = [page for stack in _stacks(file) for page in stack]
            if None in pages or len(pages) != self._stored_shape[0]:
                raise InputError("some of its pages are missing")
            for number, page in enumerate(pages):
                for box, piece in _segments(page):
                    if self._planes_last:
                        box, piece = (*box[1:], box[0]), np.moveaxis(piece, 0, -1)
                    yield (slice(number, number + 1), *box), piece


def _segments(page: Any) -> Iterator[tuple[Box, Array]]:
    """Tiles or strips, without what lies beyond the edge. A file may leave out blank ones."""
    key = page.keyframe
    for data, corner, sizes in page.segments(maxworkers=1, buffersize=PIECE_BYTES // PIECE_COPIES):
        edges = zip(corner, (1, *sizes), key.shaped, strict=True)
        box = tuple(slice(start, min(start + size, end)) for start, size, end in edges)
        if data is None:
            yield box, np.full((1,) * len(box), key.nodata, key.dtype)
        else:
            yield box, data[None][tuple(slice(cut.stop - cut.start) for cut in box)]


class TiffDraft(Draft):
    def slot(self, name: str, shape: Shape, dtype: DType) -> Sink:
        if kind(dtype) == "t" or len(shape) < 2 or not all(shape):
            raise InputError(f"TIFF cannot hold {type_name(dtype)} {shape}; use .npy")
        return _Tiles(self)


class _Tiles(Sink):
    """The last two axes are a page's, or the last three if the very last looks like channels."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft

    def write_from(self, source: Array) -> None:
        import tifffile

        shape, dtype = source.shape, UINT8 if source.dtype == BOOL else saved_type(source.dtype)
        has_samples = len(shape) > 2 and (shape[-1] <= 4 or shape[-1] < min(shape[-3:-1]))
        height, width, samples = shape[-3:] if has_samples else (*shape[-2:], 1)
        pages = source.reshape(-1, height, width, samples)
        tile = [min(TILE, size + -size % 16) for size in (height, width)]  # as the format demands
        tiles = (
            self._shown(page[top : top + tile[0], left : left + tile[1]]).astype(dtype)
            for page in pages
            for top in range(0, height, tile[0])
            for left in range(0, width, tile[1])
        )
        with failing_to("write", self._draft.path):
            tifffile.imwrite(
                self._draft.hidden,
                tiles,
                shape=shape,
                dtype=dtype,
                bigtiff=source.size * dtype.itemsize > BIG_BYTES,
                photometric="rgb" if samples in (3, 4) else "minisblack",
                planarconfig="contig" if samples > 1 else None,
                tile=tile,
                compression=None if kind(dtype) == "f" else "zlib",  # floats would hardly shrink
                compressionargs={"level": 1},
                maxworkers=1,
            )
