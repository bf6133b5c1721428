"""The tags that say how a result is shown: its colours, its colour profile and its resolution."""

from typing import Any

from tilert.dtypes import UINT8
from tilert.storage.images.tags import fitting_profile
from tilert.storage.metadata import Metadata
from tilert.storage.tiff.layout import Layout
from tilert.storage.tiff.units import LENGTHS

_LARGEST_RATIO = 2**32 - 1
"""A resolution is stored as a ratio of two numbers of 32 bits."""


def colours(metadata: Metadata, layout: Layout) -> dict[str, Any]:
    """Arguments for tifffile. Only a picture has alpha, since GDAL masks the other bands by it."""
    bands = layout.bands
    is_picture = metadata.is_picture if metadata.axes else bands in (3, 4)
    is_rgb = (is_picture and bands in (3, 4)) or (bands == 3 and layout.dtype == UINT8)
    has_alpha = is_picture and bands in (2, 4)
    extra = bands - (3 if is_rgb else 1)
    profile = fitting_profile(metadata.colour_profile, 3 if is_rgb else 1)
    return {
        "photometric": "rgb" if is_rgb else "minisblack",
        "planarconfig": None if bands == 1 else "separate" if layout.has_planes else "contig",
        "extrasamples": ["unassalpha" if has_alpha else "unspecified"] * extra or None,
        "iccprofile": profile if extra == has_alpha else None,
    }


def resolution(metadata: Metadata, level: int) -> dict[str, Any]:
    """Arguments for tifffile that keep the physical size, at a level of the pyramid.

    The size of a specimen's pixels is given in centimetres, as slide viewers expect it.
    """
    x, y = metadata.spacing("x"), metadata.spacing("y")
    if x and y and x.size and y.size and x.unit in LENGTHS and y.unit in LENGTHS:
        unit, dots = "centimeter", [0.01 / abs(s.size * LENGTHS[s.unit][1]) for s in (x, y)]
    elif per_inch := metadata.resolution():
        unit, dots = "inch", list(per_inch)
    else:
        return {}
    dots = [count / 2**level for count in dots]
    if not all(1 / _LARGEST_RATIO < count < _LARGEST_RATIO for count in dots):
        return {}
    return {"resolution": tuple(dots), "resolutionunit": unit}
