"""PNG, JPEG, BMP and TIFF, through Pillow. An image is an array of (height, width, channels).

Its channels are grey or RGB, perhaps followed by alpha. Pillow is imported only when it is needed.
"""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tilert.dtypes import UINT8, DType
from tilert.errors import InputError
from tilert.region import Array, Shape
from tilert.storage.format import Format, FormatWriter
from tilert.storage.metadata import Described, Metadata
from tilert.storage.piecewise import Source
from tilert.storage.tiff.pillow import checked_type

FORMATS = {
    ".png": "PNG",
    ".jpg": "JPEG",
    ".jpeg": "JPEG",
    ".bmp": "BMP",
    ".tif": "TIFF",
    ".tiff": "TIFF",
    ".btf": "TIFF",
}
JPEG_QUALITY = 95
BYTES_A_PIXEL = 10
"""The memory that decoding an RGB image takes: Pillow's padded copy, its bytes, and their parts."""

_PLAIN_MODES = ("L", "LA", "RGB", "RGBA", "I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def read(path: Path) -> Array:
    """The pixels, turned upright as the EXIF orientation says, in the bit depth of the file."""
    with _opened(path) as image:
        layouts = {_layout(tile) for tile in image.tile}
        is_narrowed = image.mode in ("RGB", "RGBA") and any(";16" in x[:-1] for x in layouts)
        is_animated = image.format == "PNG" and image.is_animated
        pixels = _pixels(image)
    if is_animated:
        warnings.warn(f"{path} is animated; only its first frame is read", RuntimeWarning, 2)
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


def has_keyed_pixels(path: Path, pixels: Array | Source) -> bool:
    """Whether some of its `pixels` have the one colour that a grey or RGB PNG marks as transparent.

    The transparency of a palette is not counted, since `read` gives it as an alpha channel.
    """
    with _opened(path) as image:
        if image.mode == "P" or (key := image.info.get("transparency")) is None:
            return False
        # Pillow stretches greys of 1, 2 and 4 bits to 8, but leaves their key as it is stored.
        if levels := {"1": 1, "L;2": 3, "L;4": 15}.get(_layout(image.tile[0])):
            key = (key & levels) * 255 // levels
    return any((row == key).all(-1).any() for row in np.asarray(pixels))


def as_saved(pixels: Array) -> Array:
    """The pixels in the shape that Pillow saves: a grey image has no axis for its channel."""
    return pixels[..., 0] if pixels.shape[-1] == 1 else pixels


class ImageWriter(FormatWriter):
    """Writes an image through Pillow, and so holds it whole in memory until `finish`."""

    def slot(self, name: str, shape: Shape, dtype: DType) -> Array:
        self._format = form = FORMATS[self.path.suffix.lower()]
        sizes = shape
        while sizes[:1] == (1,) and len(sizes) > (3 if sizes[-1] <= 4 else 2):
            sizes = sizes[1:]
        channels = sizes[2] if len(sizes) == 3 else 1
        if len(sizes) not in (2, 3) or channels > 4 or not all(sizes):
            raise InputError(f"an image is (height, width, 1 to 4 channels), not {shape}")
        if channels in (2, 4) and form in ("JPEG", "BMP"):
            raise InputError(f"{form} has no alpha channel; use .png")
        deep_greys = {"PNG": ["uint16"], "TIFF": ["uint16", "int32", "float32"]}.get(form, [])
        if dtype != UINT8 and (channels > 1 or dtype.name not in deep_greys):
            raise InputError(f"{form} cannot hold {dtype} {shape}; use .npy")
        self._pixels = np.empty((*sizes[:2], channels), dtype)
        return self._pixels.reshape(shape)

    def finish(self) -> None:
        from PIL import Image

        settings: dict[str, Any] = {"quality": JPEG_QUALITY} if self._format == "JPEG" else {}
        with self.hidden.open("x+b") as file:
            Image.fromarray(as_saved(self._pixels)).save(file, self._format, **settings)
        del self._pixels
        super().finish()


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
    """Opens an image. Its size is bounded by the free memory, in place of Pillow's fixed limit."""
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
            yield image
    except UnidentifiedImageError:
        raise InputError("it is not a PNG, JPEG, BMP or TIFF image that Pillow can read") from None
    finally:
        Image.MAX_IMAGE_PIXELS = bound


def _pixels(image: Any) -> Array:
    from PIL import ImageOps

    stored_type = checked_type(image) if image.format == "TIFF" else None
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "1":
        image = image.convert("L")
    elif image.mode not in _PLAIN_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    pixels = np.atleast_3d(np.asarray(image))
    return pixels.astype(stored_type or pixels.dtype.newbyteorder("="), copy=False)


def _layout(tile: Any) -> str:
    """How a part of the file stores its pixels, such as "RGB;16B"."""
    return str(tile.args if isinstance(tile.args, str) else tile.args[0])


def _with_other_order(tile: Any) -> Any:
    layout = _layout(tile)
    other = "RGBA" if layout == "LA;16B" else layout[:-1] + _OTHER_ORDER[layout[-1]]
    return tile._replace(args=other if isinstance(tile.args, str) else (other, *tile.args[1:]))


def described(path: Path, name: str | None) -> Described:
    pixels = as_saved(read(path))
    return Described(pixels, Metadata("yxc"[: pixels.ndim], is_picture=True))


def arrange(metadata: Metadata, shape: Shape) -> str:
    sizes = dict(zip(metadata.axes, shape, strict=True))
    return "yxc" if sizes.get("c", 1) > 1 else "yx"


_SUFFIXES = tuple(suffix for suffix, name in FORMATS.items() if name != "TIFF")
FORMAT = Format(_SUFFIXES, described, ImageWriter, arrange, is_for_images=True)
