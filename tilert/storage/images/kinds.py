"""The kinds of picture file, by suffix, and what Pillow can write to each.

Only Pillow's plugins that are named here ever see a file. That for EPS would start Ghostscript.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

JPEG_QUALITY = 95


class Kind(NamedTuple):
    name: str
    """The name of Pillow's plugin."""
    channels: tuple[int, ...] = ()
    """The numbers of 8-bit channels that can be written."""
    deep_greys: tuple[str, ...] = ()
    """The other types in which a single channel can be written."""
    longest_side: int = 2**31 - 1
    """In pixels."""
    settings: Mapping[str, object] = {}
    """The keywords for Pillow's `save`."""

    @property
    def is_written(self) -> bool:
        return bool(self.channels or self.deep_greys)


_ANY = (1, 2, 3, 4)
_JPEG = Kind("JPEG", (1, 3), longest_side=65500, settings={"quality": JPEG_QUALITY})
_JPEG_2000 = Kind("JPEG2000", _ANY, ("uint16",))

KINDS = {
    ".png": Kind("PNG", _ANY, ("uint16",)),
    **dict.fromkeys((".jpg", ".jpeg", ".jpe", ".jfif"), _JPEG),
    ".bmp": Kind("BMP", (1, 3)),
    ".webp": Kind("WEBP", _ANY, longest_side=16383, settings={"lossless": True, "exact": True}),
    **dict.fromkeys((".tif", ".tiff", ".btf"), Kind("TIFF", _ANY, ("uint16", "int32", "float32"))),
    ".jp2": _JPEG_2000,
    **dict.fromkeys((".j2k", ".j2c", ".jpc"), _JPEG_2000._replace(settings={"no_jp2": True})),
    ".pgm": Kind("PPM", (1,)),
    ".ppm": Kind("PPM", (3,)),
    ".pnm": Kind("PPM", (1, 3)),
    ".pfm": Kind("PPM", (), ("float32",)),
    ".tga": Kind("TGA", _ANY, longest_side=65535),
    ".apng": Kind("PNG"),
    ".jpf": Kind("JPEG2000"),
    ".jpx": Kind("JPEG2000"),
    ".pbm": Kind("PPM"),
    ".ras": Kind("SUN"),
    ".avif": Kind("AVIF"),
    ".cur": Kind("CUR"),
    ".dcx": Kind("DCX"),
    ".dds": Kind("DDS"),
    ".dib": Kind("DIB"),
    ".gif": Kind("GIF"),
    ".ico": Kind("ICO"),
    ".pcx": Kind("PCX"),
    ".psd": Kind("PSD"),
    ".qoi": Kind("QOI"),
    ".sgi": Kind("SGI"),
    ".xbm": Kind("XBM"),
    ".xpm": Kind("XPM"),
}

RECOGNISABLE = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF", "AVIF", "JPEG2000")
"""These plugins are tried whatever a file's suffix is, since their signatures leave no doubt."""


def kind_of(path: Path) -> Kind | None:
    return KINDS.get("." + path.name.lower().rpartition(".")[2])
