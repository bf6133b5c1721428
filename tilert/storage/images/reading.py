"""Reads a picture whole: Pillow decodes it, and it is copied to an array a band at a time."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tilert.dtypes import DType
from tilert.errors import InputError
from tilert.process_state import NO_WARNINGS, SharedContext
from tilert.region import Array
from tilert.storage.images import depths, tags
from tilert.storage.images.kinds import RECOGNISABLE, kind_of
from tilert.storage.images.pixels import as_saved
from tilert.storage.metadata import Described, Metadata
from tilert.storage.piecewise import boxes
from tilert.storage.tiff.pillow import checked_type, tile_size

BYTES_A_PIXEL = 8
"""The memory that reading a colour picture takes: Pillow's padded copy, and the array."""

_PLAIN_MODES = ("L", "LA", "RGB", "RGBA", "I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_WITH_FRAMES = ("PNG", "GIF", "WEBP", "AVIF", "DCX")
"""What Pillow calls the frames of other formats are layers, previews or depth maps."""


def read(path: Path) -> Array:
    """The pixels as (height, width, channels), upright, and in the bit depth of the file."""
    return np.atleast_3d(np.asarray(described(path).cells))


def described(path: Path, name: str | None = None) -> Described:
    with _opened(path) as image:
        layouts, has_low_bytes = depths.layouts(image), depths.gives_high_bytes(image)
        bits = depths.checked_bits(image, path)
        is_animated = image.format in _WITH_FRAMES and image.is_animated
        stored = _stored_type(image)  # This also refuses what Pillow would garble.
        dtype = np.dtype(np.uint16) if has_low_bytes else stored
        resolution = tags.dots_per_inch(image)
        pixels = _pixels(image, dtype)
        key, profile = _colour_key(image, layouts), image.info.get("icc_profile")
    if has_low_bytes:
        pixels = _with_low_bytes(pixels, path, is_grey=layouts == {"LA;16B"})
    elif bits and pixels.itemsize == 2:
        pixels >>= 16 - bits  # Pillow moves the grey of JPEG 2000 to the top of 16 bits.
    elif bits and bits > 8:
        warnings.warn(f"{path} has {bits}-bit samples, which are read as 8-bit", RuntimeWarning, 2)
    if is_animated:
        warnings.warn(f"{path} is animated; only its first frame is read", RuntimeWarning, 2)
    cells = as_saved(pixels)
    metadata = Metadata(
        "yxc"[: cells.ndim],
        is_picture=True,
        colour_profile=tags.fitting_profile(profile, pixels.shape[-1]),
        dots_per_inch=resolution,
    )
    return Described(cells, metadata, None if key is None else _differing(pixels, key))


@contextmanager
def _without_pixel_limit() -> Iterator[None]:
    from PIL import Image

    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = limit


_NO_PIXEL_LIMIT = SharedContext(_without_pixel_limit)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Opens an image. Its size is bounded by the free memory, in place of Pillow's fixed limit."""
    from PIL import Image, UnidentifiedImageError

    Image.init()
    expected = [kind.name] if (kind := kind_of(path)) else []
    plugins = [x for x in dict.fromkeys((*expected, *RECOGNISABLE)) if x in Image.OPEN]
    try:
        # Pillow warns of damaged metadata.
        with _NO_PIXEL_LIMIT, NO_WARNINGS, path.open("rb") as file:
            image: Any = Image.open(file, formats=plugins)
            if image.format == "ICO":  # The largest icon may be a PNG, with all that a PNG has.
                image = image.ico.getimage(image.size)
            if image.format == "PPM":
                depths.ask_for_stored_values(image)
            require_memory("an image", *image.size)
            if image.format == "TIFF":
                require_memory("a tile", *tile_size(image))
            yield image
            image.close()
    except UnidentifiedImageError:
        raise InputError("it is not a picture that Pillow can read") from None


def require_memory(what: str, width: int, height: int) -> None:
    """Raises unless the free memory can hold so many pixels while Pillow decodes them."""
    import psutil

    if width * height * BYTES_A_PIXEL > psutil.virtual_memory().available:
        raise InputError(f"{what} of {width}x{height} does not fit in memory; save it as .npy")


def _stored_type(image: Any) -> DType | None:
    """The type of the file's samples, where it is not that of Pillow's mode."""
    if image.format == "PPM" and image.mode == "I":
        return np.dtype(np.uint16)
    return checked_type(image) if image.format == "TIFF" else None


def _pixels(image: Any, dtype: DType | None) -> Array:
    pixels = None
    for box, band in _bands(image):
        if pixels is None:
            shape = (image.height, image.width, band.shape[-1])
            pixels = np.empty(shape, dtype or band.dtype.newbyteorder("="))
        pixels[box] = band
    assert pixels is not None
    return pixels


def _with_low_bytes(pixels: Array, path: Path, *, is_grey: bool) -> Array:
    """Completes 16-bit pixels that hold their high bytes. Pillow gives grey with alpha as RGBA."""
    pixels = pixels[..., ::3].copy() if is_grey else pixels
    pixels <<= 8
    with _opened(path) as image:
        depths.ask_for_low_bytes(image)
        for box, band in _bands(image):
            pixels[box] |= band[..., 1::2] if is_grey else band
    return pixels


def _bands(image: Any) -> Iterator[tuple[Any, Array]]:
    """Small boxes of the upright image, each with its pixels. Pillow would copy it whole twice."""
    from PIL import ImageOps

    ImageOps.exif_transpose(image, in_place=True)
    for rows, columns in boxes((image.height, image.width), itemsize=4):
        band = image.crop((columns.start, rows.start, columns.stop, rows.stop))
        if band.mode == "1":
            band = band.convert("L")
        elif band.mode not in _PLAIN_MODES:
            band = band.convert("RGBA" if image.has_transparency_data else "RGB")
        yield (rows, columns), np.atleast_3d(np.asarray(band))


def _colour_key(image: Any, layouts: set[str]) -> Any:
    """The one grey or RGB value that is transparent, or None. A palette's becomes alpha instead."""
    if image.mode not in ("1", "L", "I", "I;16", "RGB") or "transparency" not in image.info:
        return None
    key = image.info["transparency"]
    # Pillow stretches greys of 1, 2 and 4 bits to 8, but leaves their key as it is stored.
    if levels := {"1": 1, "L;2": 3, "L;4": 15}.get(min(layouts, default="")):
        return (key & levels) * 255 // levels
    return key


def _differing(pixels: Array, key: Any) -> Array:
    mask = np.empty(pixels.shape[:2], bool)
    for box in boxes(mask.shape, pixels[0, 0].nbytes):
        mask[box] = (pixels[box] != key).any(-1)
    return mask
