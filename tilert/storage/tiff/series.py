"""What a TIFF file holds, judged by its series: tifffile's term for pages that form one array."""

import logging
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any

import numpy as np

from tilert.errors import InputError
from tilert.region import Shape
from tilert.storage.urls import Location, Url

SLIDES = ("svs", "ndpi", "scn", "bif", "qpi", "philips")
"""The kinds of series that slide scanners write."""
_ASIDES = ("Thumbnail", "Label", "Macro", "Map", "Overview")
"""What slide scanners add to a file, beside the slide."""
_UNDESCRIBED = ("generic", "uniform")
"""The kinds of series that tifffile guesses from the pages, where no metadata describes one."""
_LOST_FILE = "OME series failed to read"
"""What tifffile logs if it cannot open a further file of an OME-TIFF."""
_BUILT_IN_CODECS = ("NONE", "ADOBE_DEFLATE", "DEFLATE", "LZMA", "PACKBITS")
"""The compressions that tifffile decodes without imagecodecs."""


@contextmanager
def opened(place: Location) -> Iterator[Any]:
    """Raises where pages are lost. tifffile only logs that, and carries on with the rest."""
    import tifffile

    def note(record: logging.LogRecord) -> bool:
        if threading.get_ident() != thread:  # The record is of a file that another thread reads.
            return True
        message = record.getMessage()
        is_error = record.levelno >= logging.ERROR and "TiffTag" not in message
        if is_error or _LOST_FILE in message:
            faults.append(message.removesuffix(". Missing data are zeroed"))
        return False

    faults: list[str] = []
    logger, thread = logging.getLogger("tifffile"), threading.get_ident()
    logger.addFilter(note)
    try:
        with (
            place.open() if isinstance(place, Url) else nullcontext(place) as source,
            tifffile.TiffFile(source, name=place.name if isinstance(place, Url) else None) as file,
        ):
            _require_an_end(file.pages)
            if not len(file.pages) or not file.series or faults:
                if isinstance(place, Url) and any(_LOST_FILE in fault for fault in faults):
                    raise InputError("its planes lie in several files; download them first")
                raise ValueError(faults[0] if faults else "it has no pages")
            yield file
    finally:
        logger.removeFilter(note)


def _require_an_end(pages: Any) -> None:
    """Raises if the pages form a loop. tifffile notices only one within the first hundred.

    Reading every page is slow, so pages 128, 256, 512 and so on are tried first. They cannot go on
    lying further into the file unless the pages end.
    """
    index, furthest = 128, 0
    try:
        while (offset := pages[index].offset) > furthest:
            index, furthest = 2 * index, offset
    except IndexError:
        return
    seen: set[int] = set()
    for page in pages:
        if page.offset in seen:
            raise ValueError(f"page {len(seen)} makes a circular reference to an earlier page")
        seen.add(page.offset)


@contextmanager
def reopened(page: Any) -> Iterator[None]:
    """Opens a page's file for a while. tifffile leaves the further files of an OME-TIFF closed."""
    handle = page.parent.filehandle
    with closing(handle) if handle.closed else nullcontext():
        handle.open()
        yield


def main_series(file: Any) -> list[Any]:
    """The series that make the array. There are several if pages were added one by one."""
    found = _images(file)
    first, *others = [x for x in found if not x.keyframe.is_reduced] or file.series[:1]
    if any((x.shape, x.dtype) != (first.shape, first.dtype) for x in others):
        if first.kind in ("scn", "ndpi"):  # Their overviews are not always marked as such.
            return [max(first, *others, key=lambda x: x.size)]
        raise InputError("its pages differ in size or type; save those that you want on their own")
    return [first, *others]


def mask_series(file: Any) -> list[Any]:
    """The full-size transparency masks, in which 0 hides a pixel."""
    return [x for x in _all_series(file) if _is_mask(x.keyframe) and not x.keyframe.is_reduced]


def has_pyramid(file: Any, stacks: list[Any]) -> bool:
    """Whether the file has coarser levels. A reduced page in strips may be a mere thumbnail."""
    pages = (x.keyframe for x in _images(file) if x is not stacks[0])
    return len(stacks[0].levels) > 1 or any(page.is_reduced and page.is_tiled for page in pages)


def shape_of(stacks: list[Any]) -> Shape:
    shape = tuple(map(int, stacks[0].shape))
    return shape if len(stacks) == 1 else (len(stacks), *shape)


def page_axes(shape: Shape, page_shape: Shape) -> list[int | None]:
    """Where each axis of a page lies in the saved shape. It is None for an axis of size 1.

    Pages of (1, 1, 20, 30, 1) in the shape (2, 5, 20, 30) give [None, None, 2, 3, None].
    """
    long = [axis for axis, size in enumerate(shape) if size > 1]
    found: list[int | None] = []
    for size in reversed(page_shape):
        if size > 1 and not (long and shape[long[-1]] == size):
            raise ValueError(f"pages of shape {page_shape} do not make an array of shape {shape}")
        found.append(long.pop() if size > 1 else None)
    return found[::-1]


def is_picture(stacks: list[Any]) -> bool:
    """Whether the series are one plane of up to 4 channels. One page may stand for many planes."""
    page = stacks[0].keyframe
    is_one_page = sum(series.size for series in stacks) == page.size
    return bool(is_one_page and page.imagedepth == 1 and page.samplesperpixel <= 4)


def _has_display_table(stacks: list[Any]) -> bool:
    """Whether the samples are grey values, which a lookup table or an inversion only displays.

    That is so in the files of microscopy, and beyond 8 bits. A stack with one palette for all its
    pages is a volume of values too. In any other file, a palette gives a picture its colours.
    """
    first, page = stacks[0], stacks[0].keyframe
    if _name(page.photometric) not in ("PALETTE", "MINISWHITE") or page.bitspersample < 8:
        return False
    if page.parent.is_imagej or first.kind == "ome" or page.bitspersample > 8:
        return True
    if is_picture(stacks):
        return False
    if len(stacks) == 1 and first.kind not in _UNDESCRIBED:
        return True
    tables = (other.aspage().colormap for series in stacks for other in series)
    return page.colormap is not None and all(np.array_equal(x, page.colormap) for x in tables)


def has_direct_colours(stacks: list[Any], page: Any) -> bool:
    """Whether a page's samples are read as they are stored, and not as the colours they display."""
    colours, codec = _name(page.photometric), _name(page.compression)
    is_jpeg = colours == "YCBCR" and codec == "JPEG" and page.planarconfig == 1
    is_direct = colours in ("MINISBLACK", "RGB") or is_jpeg or _has_display_table(stacks)
    return is_direct and not (page.bitspersample < 8 and is_picture(stacks))


def obstacle(stacks: list[Any]) -> str:
    """Why the samples cannot be taken as tifffile gives them. It is empty if they can."""
    import tifffile

    for page in (series.keyframe for series in stacks):
        colours, codec, bits = _name(page.photometric), _name(page.compression), page.bitspersample
        if not has_direct_colours(stacks, page):
            return f"its colours are {colours} of {bits} bits; save it as grey or RGB"
        if page.tags.valueof("Orientation", 1) != 1:
            return "it is stored turned or mirrored; save it upright"
        is_plain = page.predictor in (1, 2) and bits in (1, 8, 16, 32, 64)
        if not (is_plain and codec in _BUILT_IN_CODECS) and not find_spec("imagecodecs"):
            return f"its coding ({codec}) is read piece by piece only after pip install imagecodecs"
        if page.compression not in tifffile.TIFF.DECOMPRESSORS:
            return f"tifffile cannot decode its compression ({codec}); save it with deflate or LZW"
    return ""


def _images(file: Any) -> list[Any]:
    return [x for x in _all_series(file) if not _is_mask(x.keyframe) and x.name not in _ASIDES]


def _all_series(file: Any) -> list[Any]:
    """In a generic series, tifffile takes any page of half the size for a level of a pyramid."""
    return [x for top in file.series for x in (top.levels if top.kind == "generic" else [top])]


def _is_mask(page: Any) -> bool:
    return bool(page.is_mask) or _name(page.photometric) == "MASK"


def _name(tag_value: Any) -> str:
    """tifffile gives an enum for a value that it knows, and else a number."""
    return str(getattr(tag_value, "name", tag_value))
