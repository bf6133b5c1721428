"""The colour profile and the resolution of a picture."""

from contextlib import suppress
from typing import Any

from tilert.storage.images.kinds import Kind
from tilert.storage.metadata import Metadata

_ORIENTATION, _X_RESOLUTION, _Y_RESOLUTION, _RESOLUTION_UNIT = 274, 282, 283, 296
_INCH, _CENTIMETRE = 2, 3
"""Values of the ResolutionUnit tag."""
_UNITS_AN_INCH = {_INCH: 1, _CENTIMETRE: 2.54}
_SIDEWAYS = (5, 6, 7, 8)
"""The values of the Orientation tag that exchange rows and columns."""
_JPEG_DOTS = (1, 65535)
_OTHER_DOTS = (0.0254, 2**31 * 0.0254)
"""JPEG stores whole dots per inch in 16 bits. PNG and BMP store whole dots per metre in 31."""


def fitting_profile(profile: bytes | None, channels: int) -> bytes | None:
    """An ICC profile, if it is for grey or for RGB as these channels are."""
    space = b"GRAY" if channels < 3 else b"RGB "
    return profile if profile and profile[16:20] == space else None


def dots_per_inch(image: Any) -> tuple[float, float] | None:
    """The resolution along x and y that an image will have once it is turned upright."""
    exif = image.getexif()
    # Pillow makes up 72 dots per inch for a JPEG that has EXIF tags but no resolution.
    is_stated = image.format not in ("JPEG", "MPO") or image.info.get("jfif_unit") in (1, 2)
    with suppress(KeyError, TypeError, ValueError):  # The tags are missing or damaged.
        if is_stated and "dpi" in image.info:
            x, y = map(float, image.info["dpi"])
        else:
            units = _UNITS_AN_INCH[exif.get(_RESOLUTION_UNIT, _INCH)]
            x, y = (float(exif[tag]) * units for tag in (_X_RESOLUTION, _Y_RESOLUTION))
        if x > 0 and y > 0:
            return (y, x) if exif.get(_ORIENTATION) in _SIDEWAYS else (x, y)
    return None


def save_settings(kind: Kind, metadata: Metadata, channels: int) -> dict[str, Any]:
    """The keywords for Pillow's `save`. A plugin ignores those that its format has no place for."""
    from PIL import Image

    settings = dict(kind.settings)
    is_webp = kind.name == "WEBP"  # WebP stores grey as RGB, and its resolution as EXIF tags.
    profile = fitting_profile(metadata.colour_profile, channels)
    if profile and not (is_webp and channels < 3):
        settings["icc_profile"] = profile
    if metadata.dots_per_inch:
        given = zip(metadata.dots_per_inch, "xy", strict=True)
        x, y = (dots / float(metadata.grid(axis).step) for dots, axis in given)
        fewest, most = _JPEG_DOTS if kind.name == "JPEG" else _OTHER_DOTS
        if fewest <= x <= most and fewest <= y <= most:
            settings["dpi"] = x, y
            if is_webp:
                settings["exif"] = exif = Image.Exif()
                exif.update({_X_RESOLUTION: x, _Y_RESOLUTION: y, _RESOLUTION_UNIT: _INCH})
    return settings
