"""PNG, JPEG, BMP and TIFF, through Pillow. An image is an array of (height, width, channels).

Its channels are grey or RGB, perhaps followed by alpha. Pillow is imported only when it is needed.
"""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from tilert.dtypes import UINT8
from tilert.errors import InputError
from tilert.region import Array

FORMATS = {
    ".png": "PNG",
    ".jpg": "JPEG",
    ".jpeg": "JPEG",
    ".bmp": "BMP",
    ".tif": "TIFF",
    ".tiff": "TIFF",
}
JPEG_QUALITY = 95
BYTES_A_PIXEL = 10
"""What decoding an RGB image takes: Pillow's padded copy, its bytes, and their parts."""

_PLAIN_MODES = ("L", "LA", "RGB", "RGBA", "I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def read(path: Path) -> Array:
    """Upright, as its EXIF orientation says, and with the depth that it was saved in."""
    with _opened(path) as image:
        layouts = {_layout(tile) for tile in image.tile}
        is_narrowed = image.mode in ("RGB", "RGBA") and any(";16" in x[:-1] for x in layouts)
        pixels = _pixels(image)
    if not is_narrowed:
        return pixels
    # Pillow keeps the high byte of a 16-bit colour. Told the other byte order, it keeps the low.
    with _opened(path) as image:
        image.tile = [_with_other_order(tile) for tile in image.tile]
        low = _pixels(image)
    if layouts == {"LA;16B"}:
        pixels, low = pixels[..., ::3], low[..., 1::2]
    wide: Array = pixels.astype(np.uint16) << 8 | low
    return wide


def write(file: IO[bytes], pixels: Array, suffix: str) -> None:
    from PIL import Image

    name = FORMATS[suffix]
    channels = pixels.shape[2] if pixels.ndim == 3 else 1
    if pixels.ndim not in (2, 3) or channels > 4 or not pixels.size:
        raise InputError(f"an image is (height, width, 1 to 4 channels), not {pixels.shape}")
    if channels in (2, 4) and name in ("JPEG", "BMP"):
        raise InputError(f"{name} has no alpha channel; use .png")
    deep_greys = {"PNG": ["uint16"], "TIFF": ["uint16", "int32", "float32"]}.get(name, [])
    if pixels.dtype != UINT8 and (channels > 1 or pixels.dtype.name not in deep_greys):
        raise InputError(f"{name} cannot hold {pixels.dtype} {pixels.shape}; use .npy")
    image = Image.fromarray(pixels.reshape(pixels.shape[:2]) if channels == 1 else pixels)
    image.save(file, name, **({"quality": JPEG_QUALITY} if name == "JPEG" else {}))


def stretched(pixels: Array, height: int, width: int) -> Array:
    """Resized bilinearly, with the averaging that keeps a smaller image free of aliasing."""
    from PIL import Image

    planes = np.moveaxis(pixels if pixels.dtype == UINT8 else pixels.astype(np.float32), -1, 0)
    resized = (
        Image.fromarray(x).resize((width, height), Image.Resampling.BILINEAR) for x in planes
    )
    result = np.stack([np.asarray(plane) for plane in resized], -1)
    return result if result.dtype == pixels.dtype else np.rint(result).astype(pixels.dtype)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """The bound on an image's size is the free memory, in place of Pillow's fixed one."""
    import psutil
    from PIL import Image, UnidentifiedImageError

    bound, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with (
            warnings.catch_warnings(action="ignore"),  # of damaged metadata
            path.open("rb") as file,
            Image.open(file, formats=list(set(FORMATS.values()))) as image,
        ):
            if image.width * image.height * BYTES_A_PIXEL > psutil.virtual_memory().available:
                size = f"{image.width}x{image.height}"
                raise InputError(f"an image of {size} does not fit in memory; save it as .npy")
            if image.format == "TIFF" and (pages := getattr(image, "n_frames", 1)) > 1:
                raise InputError(f"it has {pages} pages; save one of them, or all as .npy")
            yield image
    except UnidentifiedImageError:
        raise InputError("it is not a PNG, JPEG, BMP or TIFF image that Pillow can read") from None
    finally:
        Image.MAX_IMAGE_PIXELS = bound


def _pixels(image: Any) -> Array:
    from PIL import ImageOps

    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "1":
        image = image.convert("L")
    elif image.mode not in _PLAIN_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    pixels = np.atleast_3d(np.asarray(image))
    return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)


def _layout(tile: Any) -> str:
    """How a part of the file stores its pixels, such as "RGB;16B"."""
    return str(tile.args if isinstance(tile.args, str) else tile.args[0])


def _with_other_order(tile: Any) -> Any:
    layout = _layout(tile)
    other = "RGBA" if layout == "LA;16B" else layout[:-1] + _OTHER_ORDER[layout[-1]]
    return tile._replace(args=other if isinstance(tile.args, str) else (other, *tile.args[1:]))
