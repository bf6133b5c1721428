"""The colour profile and the resolution of a picture."""

from contextlib import suppress
from typing import Any

from tilert.storage.images.kinds import Kind
from tilert.storage.metadata import Metadata
from tilert.storage.tiff.tags import (
    CENTIMETRE,
    INCH,
    ORIENTATION,
    RESOLUTION_UNIT,
    SIDEWAYS,
    X_RESOLUTION,
    Y_RESOLUTION,
)

_UNITS_AN_INCH = {INCH: 1, CENTIMETRE: 2.54}
"""By the value of ResolutionUnit, for the two that EXIF takes over from TIFF."""
_COLOUR_SPACE = slice(16, 20)
"""Where an ICC profile names the colours that it is for."""
_JPEG_DOTS = (1, 65535)
_OTHER_DOTS = (0.0254, 2**31 * 0.0254)
"""JPEG stores whole dots per inch in 16 bits. PNG and BMP store whole dots per metre in 31."""


def fitting_profile(profile: bytes | None, channels: int) -> bytes | None:
    """An ICC profile, if it is for grey or for RGB as these channels are."""
    space = b"GRAY" if channels < 3 else b"RGB "
    return profile if profile and profile[_COLOUR_SPACE] == space else None


def dots_per_inch(image: Any) -> tuple[float, float] | None:
    """The resolution along x and y that an image will have once it is turned upright."""
    exif = image.getexif()
    # Pillow makes up 72 dots per inch for a JPEG that has EXIF tags but no resolution.
    is_stated = image.format not in ("JPEG", "MPO") or image.info.get("jfif_unit") in (1, 2)
    with suppress(KeyError, TypeError, ValueError):  # The tags are missing or damaged.
        if is_stated and "dpi" in image.info:
            x, y = map(float, image.info["dpi"])
        else:
            units = _UNITS_AN_INCH[exif.get(RESOLUTION_UNIT, INCH)]
            x, y = (float(exif[tag]) * units for tag in (X_RESOLUTION, Y_RESOLUTION))
        if x > 0 and y > 0:
            return (y, x) if exif.get(ORIENTATION) in SIDEWAYS else (x, y)
    return None


def save_settings(kind: Kind, metadata: Metadata, channels: int) -> dict[str, Any]:
    """The keywords for Pillow's `save`. A plugin ignores those that its format has no place for."""
    from PIL import Image

    settings = dict(kind.settings)
    is_webp = kind.name == "WEBP"  # WebP stores grey as RGB, and its resolution as EXIF tags.
    profile = fitting_profile(metadata.colour_profile, channels)
    if profile and not (is_webp and channels < 3):
        settings["icc_profile"] = profile
    if resolution := metadata.resolution():
        x, y = resolution
        fewest, most = _JPEG_DOTS if kind.name == "JPEG" else _OTHER_DOTS
        if fewest <= x <= most and fewest <= y <= most:
            settings["dpi"] = x, y
            if is_webp:
                settings["exif"] = exif = Image.Exif()
                exif.update({X_RESOLUTION: x, Y_RESOLUTION: y, RESOLUTION_UNIT: INCH})
    return settings
