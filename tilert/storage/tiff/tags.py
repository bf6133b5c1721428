"""The values of the single tags that hold metadata, whether tifffile or Pillow has read them."""

from collections.abc import Callable
from math import isfinite
from typing import Any, TypeAlias

import numpy as np

from tilert.dtypes import DType

Tags: TypeAlias = Callable[[int], Any]
"""Gives the value of the tag with a code, or None if the page has no such tag."""

ORIENTATION, X_RESOLUTION, Y_RESOLUTION, RESOLUTION_UNIT = 274, 282, 283, 296
COLOUR_PROFILE, GDAL_NODATA = 34675, 42113

REDUCED, IS_MASK = 1, 4
"""Bits of the NewSubfileType tag."""
SIDEWAYS = (5, 6, 7, 8)
"""The values of the Orientation tag that exchange rows and columns."""
INCH, CENTIMETRE = 2, 3
"""Values of ResolutionUnit. The first holds where the tag is absent."""
_UNITS_IN_AN_INCH = {INCH: 1, CENTIMETRE: 2.54, 4: 25.4, 5: 25400}
"""By the value of ResolutionUnit: inches, centimetres, millimetres and micrometres."""


def nodata_of(tags: Tags, dtype: DType) -> float | None:
    """GDAL's mark for a missing cell, as `dtype` holds it. It is None if no cell can have it."""
    try:
        value = float(text := str(tags(GDAL_NODATA)).replace(",", "."))
    except ValueError:
        return None
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return float(dtype.type(value))
    if dtype.kind not in "iu" or not value.is_integer():
        return None
    whole = int(text) if text.lstrip("-").isdigit() else int(value)  # A float has only 53 bits.
    return whole if np.iinfo(dtype).min <= whole <= np.iinfo(dtype).max else None


def resolution(tags: Tags) -> tuple[float, float] | None:
    """The pixels in a unit along x and y, whichever unit that is."""
    try:
        x, y = (_ratio(tags(code)) for code in (X_RESOLUTION, Y_RESOLUTION))
    except (TypeError, ValueError, ZeroDivisionError):
        return None
    return (x, y) if x > 0 and y > 0 and isfinite(x * y) else None


def dots_per_inch(tags: Tags) -> tuple[float, float] | None:
    dots, units = resolution(tags), _UNITS_IN_AN_INCH.get(tags(RESOLUTION_UNIT) or INCH)
    if dots is None or units is None:
        return None
    x, y = dots[0] * units, dots[1] * units
    return (y, x) if tags(ORIENTATION) in SIDEWAYS else (x, y)


def colour_profile(tags: Tags) -> bytes | None:
    profile = tags(COLOUR_PROFILE)
    return profile if isinstance(profile, bytes) and profile else None


def _ratio(value: Any) -> float:
    return float(value[0] / value[1] if isinstance(value, tuple) else value)
