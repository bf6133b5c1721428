"""Reads a TIFF file, with tifffile if possible, which decodes a tile or a strip at a time.

A picture that needs more than decoding (a palette, CMYK, a turn) is left to Pillow, which holds
it whole. So is any picture if tifffile is not installed, or lacks its codec. A file that Pillow
would not read faithfully is refused.
"""

import warnings
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from tilert.errors import InputError
from tilert.extras import install_command
from tilert.process_state import NO_WARNINGS
from tilert.region import Array
from tilert.storage import images
from tilert.storage.faults import warn_if_notable
from tilert.storage.images.reading import require_memory
from tilert.storage.metadata import Described, Metadata
from tilert.storage.piecewise import Source
from tilert.storage.tiff import geo, pages, pillow, series, tags
from tilert.storage.tiff.describing import metadata_of
from tilert.storage.urls import Location

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def has_tifffile() -> bool:
    return find_spec("tifffile") is not None


def read(place: Location, name: str | None = None) -> Described:
    """The array in the shape that it was saved in, at its finest level."""
    path = cast(Path, place)  # Pillow's readers only open it, and a Url opens as a Path does.
    with place.open("rb") as start:
        is_tiff = start.read(4) in _SIGNATURES
    if not is_tiff:
        return _picture(images.read(path), Metadata())
    if not has_tifffile():
        return _read_without_tifffile(path)
    with series.opened(place) as file:
        stacks = series.main_series(file)
        page, obstacle = stacks[0].keyframe, series.obstacle(stacks)
        if obstacle and not (series.is_picture(stacks) and page.offset == file.pages.first.offset):
            raise InputError(obstacle)
        _warn_of_parts_left_out(place, file)
        metadata, mask = metadata_of(file, stacks), _mask(place, file, page)
        if not obstacle:
            return Described(pages.cells(place, stacks), metadata, mask)
        # Pillow misses the tags after a damaged one, but its decoder, like tifffile, reads on.
        require_memory("a tile", int(page.tilewidth), int(page.tilelength))
        if not series.has_direct_colours(stacks, page):
            metadata = replace(metadata, nodata=None)  # It is a stored value, and not a colour.
        if page.tags.valueof(tags.ORIENTATION, 1) != 1:
            if mask or metadata.is_georeferenced:
                _warn(place, "is turned upright, and so loses its mask and its place on Earth")
            metadata = replace(metadata, is_georeferenced=False, header=None, spacings={})
            mask = None
    return _picture(_read_whole(path, obstacle), metadata, mask)


def _picture(pixels: Array, metadata: Metadata, mask: Source | None = None) -> Described:
    cells = images.as_saved(pixels)
    return Described(cells, replace(metadata, axes="yxc"[: cells.ndim], is_picture=True), mask)


def _mask(place: Location, file: Any, page: Any) -> Source | None:
    if not (masks := series.mask_series(file)):
        return None
    height, width = page.imagelength, page.imagewidth
    if [(x.keyframe.shape, x.size) for x in masks] == [((height, width), height * width)]:
        return pages.mask(place, masks)
    _warn(place, "has masks that are not one plane of its own size, and they are ignored")
    return None


def _warn_of_parts_left_out(place: Location, file: Any) -> None:
    if file.is_ome and "BinaryOnly" in file.ome_metadata:
        _warn(place, "is one part of an OME data set, and only its own pages are read")
    if file.is_scn and len(file.series) > 2:  # The first is an overview of the whole slide.
        _warn(place, "has several scanned regions, and only the largest is read")
    if file.is_bif:
        _warn(place, "is read as its tiles are stored; where they overlap, they are not stitched")


def _warn(place: Location, message: str) -> None:
    warnings.warn(f"{place} {message}", RuntimeWarning, 3)


def _read_without_tifffile(path: Path) -> Described:
    pixels = _read_whole(
        path, f"tifffile reads it piece by piece, after {install_command('large')}"
    )
    with NO_WARNINGS:  # Pillow warns of damaged metadata
        found = pillow.first_tags(path)
    metadata = Metadata(
        nodata=tags.nodata_of(found.get, pixels.dtype) if pillow.is_direct(found) else None,
        colour_profile=tags.colour_profile(found.get),
        dots_per_inch=tags.dots_per_inch(found.get),
        # Only tifffile could write the tags again. An empty header lets the writer say so.
        header=geo.GeoHeader({}) if geo.is_georeferenced(found.get) else None,
    )
    return _picture(pixels, metadata)


def _read_whole(path: Path, reason: str) -> Array:
    """Reads a picture with Pillow. `reason` says why tifffile does not, and what would help."""
    try:
        if not has_tifffile():
            with NO_WARNINGS:  # Pillow warns of damaged metadata
                pillow.check_single_picture(path)
        pixels = images.read(path)
    except Exception as error:  # Pillow fails alike on damage and on layouts that it does not know
        cause = error if isinstance(error, InputError) else f"Pillow cannot decode it: {error}"
        raise InputError(f"{cause} ({reason})") from error
    warn_if_notable(pixels.nbytes, f"{path} is held whole in memory: {reason}")
    return pixels
