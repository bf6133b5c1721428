"""Reads a TIFF file, with tifffile if possible, which decodes a tile or a strip at a time.

A picture that needs more than decoding (a palette, CMYK, a turn) is left to Pillow, which holds
it whole. So is any picture if tifffile is not installed, or lacks its codec. A file that Pillow
would not read faithfully is refused.
"""

import warnings
from importlib.util import find_spec
from pathlib import Path

from tilert.errors import InputError
from tilert.region import Array
from tilert.storage import images
from tilert.storage.faults import EXTRA, warn_if_notable
from tilert.storage.piecewise import Source
from tilert.storage.tiff import pages, pillow, series

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def has_tifffile() -> bool:
    return find_spec("tifffile") is not None


def read_tiff(path: Path, *, as_picture: bool) -> Array | Source | None:
    """The array in the shape that it was saved in, at its finest level.

    `as_picture` asks for (height, width, channels), or None if the file is no single picture.
    """
    if not _has_signature(path):
        pixels = images.read(path)
    elif not has_tifffile():
        pixels = _read_whole(path, f"tifffile reads it piece by piece, after {EXTRA}")
    else:
        with series.opened(path) as file:
            stacks = series.main_series(file)
            is_picture = series.is_picture(stacks)
            if file.is_ome and "BinaryOnly" in file.ome_metadata:
                message = "is one part of an OME data set, and only its own pages are read"
                warnings.warn(f"{path} {message}", RuntimeWarning, 2)
            if not (obstacle := series.obstacle(stacks)):
                if as_picture and not is_picture:
                    return None
                return pages.cells(path, stacks, as_picture=as_picture)
            is_first_page = stacks[0].keyframe.offset == file.pages.first.offset
            if not (is_picture and is_first_page):
                raise InputError(obstacle)
        pixels = _read_whole(path, obstacle)
    return pixels if as_picture else images.as_saved(pixels)


def has_masked_pixels(path: Path) -> bool:
    """Whether a mask page hides some pixel. Without tifffile, `read` refuses a file with one."""
    if not (_has_signature(path) and has_tifffile()):
        return False
    with series.opened(path) as file:
        masks = series.mask_pages(file)
        return any(not piece.all() for mask in masks for _, piece in pages.segments(mask))


def _has_signature(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in _SIGNATURES


def _read_whole(path: Path, reason: str) -> Array:
    """Reads a picture with Pillow. `reason` says why tifffile does not, and what would help."""
    try:
        if not has_tifffile():
            with warnings.catch_warnings(action="ignore"):  # Pillow warns of damaged metadata
                pillow.check_single_picture(path)
        pixels = images.read(path)
    except Exception as error:  # Pillow fails alike on damage and on layouts that it does not know
        cause = error if isinstance(error, InputError) else f"Pillow cannot decode it: {error}"
        raise InputError(f"{cause} ({reason})") from error
    warn_if_notable(pixels.nbytes, f"{path} is held whole in memory: {reason}")
    return pixels
