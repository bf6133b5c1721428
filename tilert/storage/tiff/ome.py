"""Writes OME-TIFF, whose XML names the axes and gives the sizes of the cells."""

from math import inf
from typing import Any

import numpy as np

from tilert.dtypes import DType, type_name
from tilert.errors import InputError
from tilert.region import Shape
from tilert.storage.metadata import Metadata
from tilert.storage.tiff.assembly import Image
from tilert.storage.tiff.layout import Layout, split_axes
from tilert.storage.tiff.overviews import Level
from tilert.storage.tiff.spacings import OME_ATTRIBUTES
from tilert.storage.tiff.units import LENGTHS, TIMES
from tilert.storage.tiff.writing import TiffWriter

_UNKNOWN_LENGTH = "reference frame"
"""OME's unit for lengths that have none. Without a unit, they would count as micrometres."""


def arrange(metadata: Metadata, shape: Shape) -> str:
    """Each channel has pages of its own, but for the colours of a picture."""
    further, channels = split_axes(metadata, shape)
    _check_axes(further)
    if metadata.is_picture and channels in (3, 4):
        return "".join(axis for axis in "tz" if axis in further) + "yxc"
    kept = further + "c" * (channels > 1)
    return "".join(axis for axis in "tcz" if axis in kept) + "yx"


class OmeWriter(TiffWriter):
    is_ome = True

    def _layout(self, shape: Shape, dtype: DType) -> Layout:
        _check_axes(self.metadata.axes)
        layout = super()._layout(shape, dtype)
        if layout.dtype.kind != "f" and layout.dtype.itemsize > 4:
            raise InputError(f"OME-TIFF cannot hold {type_name(dtype)}; choose a type of 32 bits")
        stored = np.dtype(np.float32) if layout.dtype == np.float16 else layout.dtype
        return layout._replace(dtype=stored, has_planes=False)

    def _images(self, levels: list[Level]) -> list[Image]:
        images = [Image(tiles, self._options(tiles, n)) for n, (tiles, _) in enumerate(levels)]
        layout = images[0].tiles.layout
        axes = self.metadata.axes[: len(layout.outer)].upper() + "YXS"[: len(layout.page_shape)]
        described = {"axes": axes, **_cell_sizes(self.metadata)}
        images[0].options.update(metadata=described, subifds=len(images) - 1)
        return images


def _check_axes(axes: str) -> None:
    if others := [axis for axis in axes if axis not in "tczyx"]:
        raise InputError(
            f'OME-TIFF has the axes t, c, z, y and x, but the result also has "{others[0]}"; '
            "name the source's axes, or write a plain .tif"
        )


def _cell_sizes(metadata: Metadata) -> dict[str, Any]:
    """The attributes of OME's Pixels. A time of no known unit cannot be given."""
    attributes: dict[str, Any] = {}
    for axis, key in OME_ATTRIBUTES.items():
        if (spacing := metadata.spacing(axis)) is None or not 0 < abs(spacing.size) < inf:
            continue
        length = LENGTHS[spacing.unit][0] if spacing.unit in LENGTHS else _UNKNOWN_LENGTH
        if unit := TIMES.get(spacing.unit) if axis == "t" else length:
            attributes |= {key: abs(float(spacing.size)), f"{key}Unit": unit}
    return attributes
