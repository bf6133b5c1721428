"""Samples of more than 8 bits, which Pillow narrows or rescales without saying so.

All functions take an image that is opened but not yet loaded. Its `tile` lists the parts of the
file, each with the decoder and the layout that Pillow will use for it.
"""

import mmap
import sys
from pathlib import Path
from typing import Any

from tilert.errors import InputError

_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_JPEG_2000_START = b"\xff\x4f\xff\x51"
"""The markers that begin a codestream. The number of components lies 40 bytes on."""
_ADVICE = "convert it to TIFF"


def layouts(image: Any) -> set[str]:
    """How the parts of a PNG, TIFF or PPM file store their pixels, such as "RGB;16B"."""
    return set(map(_layout, image.tile)) if image.format in ("PNG", "TIFF", "PPM") else set()


def gives_high_bytes(image: Any) -> bool:
    """Whether it has 16-bit colours, of which Pillow keeps the high bytes."""
    return image.mode in ("RGB", "RGBA") and any(";16" in x[:-1] for x in layouts(image))


def ask_for_low_bytes(image: Any) -> None:
    """Tells Pillow the other byte order, so that it keeps the low bytes of 16-bit colours."""
    image.tile = [_with_other_order(tile) for tile in image.tile]


def ask_for_stored_values(image: Any) -> None:
    """Stops Pillow from rescaling a PGM or PPM file whose largest value exceeds 255."""
    tile = image.tile[0]
    if tile[0] == "raw" or image.mode == "1" or tile.args[-1] <= 255:
        return
    if tile[0] == "ppm" and image.mode in ("I", "RGB"):
        image.tile = [tile._replace(codec_name="raw", args=f"{image.mode};16B")]
    elif image.mode == "I":
        image.tile = [tile._replace(args=(tile.args[0], 65535))]
    else:
        raise InputError(f"Pillow would cut its 16-bit samples to 8 bits; {_ADVICE}")


def checked_bits(image: Any, path: Path) -> int | None:
    """The bits of a sample, for the formats whose depth Pillow hides. Raises if some would be lost.

    AVIF is let through, since it is lossy anyway and its photographs often have 10 bits.
    """
    if image.format not in ("AVIF", "DDS", "JPEG2000", "SGI"):
        return None
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if image.format == "AVIF":
            return _avif_bits(data)
        if image.format == "JPEG2000":
            bits = _jpeg_2000_bits(data)
        else:
            bits = 8 * data[3] if image.format == "SGI" else _dds_bits(image)
    if bits > (kept := 16 if image.mode == "I;16" else 8):
        raise InputError(f"Pillow would cut its {bits}-bit samples to {kept} bits; {_ADVICE}")
    return bits


def _avif_bits(data: mmap.mmap) -> int:
    """The box av1C has a flag for more than 8 bits, and one for 12."""
    start = data.find(b"av1C")
    flags = data[start + 6] if start >= 0 else 0
    return 8 if not flags & 0x40 else 12 if flags & 0x20 else 10


def _jpeg_2000_bits(data: mmap.mmap) -> int:
    """Each component has three bytes. The first is its bits less one, plus 128 if it is signed."""
    if (start := data.find(_JPEG_2000_START)) < 0:
        raise ValueError("it has no codestream")
    count = int.from_bytes(data[start + 40 : start + 42])
    deepest = max(data[start + 42 : start + 42 + 3 * count : 3])
    if deepest >= 128:
        raise InputError(f"Pillow would shift its signed samples; {_ADVICE}")
    return deepest + 1


def _dds_bits(image: Any) -> int:
    if image.tile and image.tile[0][0] == "dds_rgb":
        return int(max(mask.bit_count() for mask in image.tile[0].args[1]))
    return 16 if str(getattr(image, "pixel_format", "")).startswith("BC6") else 8


def _layout(tile: Any) -> str:
    return str(tile.args if isinstance(tile.args, str) else tile.args[0])


def _with_other_order(tile: Any) -> Any:
    layout = _layout(tile)
    other = "RGBA" if layout == "LA;16B" else layout[:-1] + _OTHER_ORDER[layout[-1]]
    return tile._replace(args=other if isinstance(tile.args, str) else (other, *tile.args[1:]))
