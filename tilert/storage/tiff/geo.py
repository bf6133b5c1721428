"""The GeoTIFF tags, which place a raster on Earth, and how they change with a result's grid."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tilert.errors import InputError
from tilert.storage.metadata import Grid
from tilert.storage.tiff.tags import Tags

PIXEL_SCALE, TIE_POINTS, TRANSFORMATION, RPC = 33550, 33922, 34264, 50844
KEYS, KEY_DOUBLES, KEY_TEXT = 34735, 34736, 34737
_NUMERIC = (PIXEL_SCALE, TIE_POINTS, TRANSFORMATION, RPC, KEYS, KEY_DOUBLES)

_GROUP_SIZES = {PIXEL_SCALE: 3, TIE_POINTS: 6, TRANSFORMATION: 16, RPC: 92}
"""A sound tag has a multiple of this many values."""
_PIXEL_IS_POINT = (1025, 0, 1, 2)
"""The entry among the keys which says that coordinates count from a pixel's centre."""
_RPC_OFFSETS, _RPC_SCALES = [3, 2], [8, 7]
"""Where the rational polynomial coefficients have their offset and scale for (columns, rows)."""


class GeoHeader(NamedTuple):
    numbers: Mapping[int, tuple[float, ...]]
    """The values of the numeric tags, by their codes."""
    text: bytes = b""
    """The text that keys point into, as it is stored."""

    def on_grid(self, x: Grid, y: Grid) -> "GeoHeader":
        """The header of a result. Its raster coordinate u is the source's `start + u * step`."""
        if x == y == Grid():
            return self
        for code, values in self.numbers.items():
            if len(values) % _GROUP_SIZES.get(code, 1):
                raise InputError(f"the source's GeoTIFF tag {code} has {len(values)} values")
        tags = {code: np.array(values) for code, values in self.numbers.items()}
        step = np.array([x.step, y.step], float)
        centre = np.array([x.first_centre, y.first_centre], float)
        start = centre if self._is_point() else np.array([x.start, y.start], float)
        scale = tags.get(PIXEL_SCALE)
        if TIE_POINTS in tags:
            ties = tags[TIE_POINTS].reshape(-1, 6)
            if len(ties) == 1 and scale is not None and scale[1] > 0:
                # Many readers expect a lone tie point at the raster's origin. Rows run southwards.
                ties[0, 3:5] += (start - ties[0, :2]) * scale[:2] * (1, -1)
                ties[0, :2] = 0
            else:
                ties[:, :2] = (ties[:, :2] - start) / step
        if scale is not None:
            scale[:2] *= step
        if TRANSFORMATION in tags:
            matrix = tags[TRANSFORMATION].reshape(4, 4)
            matrix[:, 3] += matrix[:, :2] @ start
            matrix[:, :2] *= step
        if RPC in tags:  # These always count from a pixel's centre.
            tags[RPC][_RPC_OFFSETS] = (tags[RPC][_RPC_OFFSETS] - centre) / step
            tags[RPC][_RPC_SCALES] /= step
        return GeoHeader({code: tuple(v.tolist()) for code, v in tags.items()}, self.text)

    def extratags(self) -> list[tuple[Any, ...]]:
        """The tags as tifffile takes them for writing."""
        numbers = self.numbers.items()
        tags = [(code, "H" if code == KEYS else "d", len(v), v, False) for code, v in numbers]
        return [*tags, (KEY_TEXT, "s", 0, self.text, False)] if self.text else [*tags]

    def _is_point(self) -> bool:
        keys = self.numbers.get(KEYS, ())
        return any(keys[at : at + 4] == _PIXEL_IS_POINT for at in range(4, len(keys), 4))


def is_georeferenced(tags: Tags) -> bool:
    return any(tags(code) is not None for code in (TIE_POINTS, TRANSFORMATION, RPC, KEYS))


def header_of(page: Any) -> GeoHeader | None:
    """The GeoTIFF tags of a page of tifffile's, whose file is open."""
    if not is_georeferenced(page.tags.valueof):
        return None
    numbers = {}
    for code in _NUMERIC:
        if (value := page.tags.valueof(code)) is not None and np.size(value):
            numbers[code] = tuple(np.ravel(value).astype(int if code == KEYS else float).tolist())
    # tifffile strips the text's value, which would move what the keys point to.
    return GeoHeader(numbers, page.tags[KEY_TEXT].astuple()[3] if KEY_TEXT in page.tags else b"")
