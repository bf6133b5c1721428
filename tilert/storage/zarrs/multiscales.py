"""Reads the attributes of an OME-Zarr image, of versions 0.1 to 0.5.

Many files are not strictly valid, so nothing is demanded here but the paths of the levels.
"""

import warnings
from collections.abc import Mapping
from math import isfinite, prod
from typing import Any, NamedTuple

from tilert.errors import InputError
from tilert.storage.metadata import UNNAMED, Metadata, Spacing
from tilert.storage.zarrs.dimensions import letter_of

ORDER = "tczyx"
"""The order of an image's axes. Before version 0.3, every image has all five."""

_LETTERS_OF_TYPES = {"time": "t", "channel": "c"}
_UNITS = {
    **dict.fromkeys(("um", "\u00b5m", "\u03bcm", "micron", "microns"), "micrometer"),
    "nm": "nanometer",
    "mm": "millimeter",
    "m": "meter",
    "s": "second",
    "ms": "millisecond",
}
"""Spellings of units that files have in place of the standard's."""


def ome_attributes(attributes: Mapping[str, Any]) -> Mapping[str, Any]:
    """Of a group's attributes, those of OME-Zarr. Version 0.5 has them under a key of their own."""
    inner = attributes.get("ome")
    return inner if isinstance(inner, dict) else attributes


class Level(NamedTuple):
    """One array of an image's pyramid."""

    attributes: Mapping[str, Any]
    multiscale: Mapping[str, Any]
    dataset: Mapping[str, Any]

    @property
    def path(self) -> str:
        return str(self.dataset["path"]).removeprefix("./").strip("/")

    def metadata(self, rank: int, own_axes: str, place: object) -> Metadata:
        """`own_axes` are those that the array names itself. Messages call the image `place`."""
        given = self.multiscale.get("axes") or own_axes or (ORDER if rank == len(ORDER) else "")
        axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in given]
        if axes and len(axes) != rank:
            _warn(f"{place} names {len(axes)} axes, but has {rank}; the names are ignored")
            axes = []
        letters = _letters(axes)
        try:
            spacings = self._spacings(axes, letters) if axes else {}
        except (LookupError, TypeError, ValueError):
            _warn(f"{place} has coordinate transformations that cannot be used; they are ignored")
            spacings = {}
        return Metadata(
            axes=letters,
            spacings=spacings,
            has_pyramid=len(self.multiscale["datasets"]) > 1,
            is_labels="image-label" in self.attributes,
        )

    def _spacings(self, axes: list[dict[str, Any]], letters: str) -> dict[str, Spacing]:
        """Applies the level's transformations, then the image's, to the index of a cell.

        A scale of 2 and a translation by 1, then a scale of 10, give size 20 and origin 10.
        """
        steps = [*_transformations(self.dataset), *_transformations(self.multiscale)]
        sizes, origins = [1.0] * len(axes), [0.0] * len(axes)
        for step in steps:
            if step["type"] == "scale":
                sizes = [a * float(b) for a, b in zip(sizes, step["scale"], strict=True)]
                origins = [a * float(b) for a, b in zip(origins, step["scale"], strict=True)]
            elif step["type"] != "identity":
                origins = [a + float(b) for a, b in zip(origins, step["translation"], strict=True)]
        units = (str(axis.get("unit") or "") for axis in axes)
        return {
            letter: Spacing(size, _UNITS.get(unit, unit), origin)
            for letter, size, unit, origin in zip(letters, sizes, units, origins, strict=True)
            if steps and letter in "tzyx" and size and isfinite(size + origin)
        }


def levels_of(attributes: Mapping[str, Any]) -> list[list[Level]]:
    """For each image in a group's OME attributes, its levels from the finest on."""
    multiscales = attributes.get("multiscales")
    if not isinstance(multiscales, list):
        return []
    images = []
    for multiscale in multiscales:
        datasets = multiscale.get("datasets") if isinstance(multiscale, dict) else None
        if not datasets or not all(isinstance(x, dict) and "path" in x for x in datasets):
            raise InputError('its "multiscales" lack the paths of levels; name one array in it')
        images.append(_finest_first([Level(attributes, multiscale, x) for x in datasets]))
    return images


def _finest_first(levels: list[Level]) -> list[Level]:
    """The standard demands this order, so levels that have no scales are taken to be in it."""

    def cell_volume(level: Level) -> float:
        """In floats, since a text or a list among the scales would be repeated, not refused."""
        return abs(prod(map(float, _transformations(level.dataset)[0]["scale"])))

    try:
        return sorted(levels, key=cell_volume)
    except (LookupError, OverflowError, TypeError, ValueError):
        return levels


def _transformations(holder: Mapping[str, Any]) -> list[Any]:
    return holder.get("coordinateTransformations") or []


def _letters(axes: list[dict[str, Any]]) -> str:
    """A letter for each axis. Axes of space that all have unknown names go by their order."""
    letters = [_LETTERS_OF_TYPES.get(str(x.get("type"))) or letter_of(x.get("name")) for x in axes]
    space = [index for index, axis in enumerate(axes) if axis.get("type") == "space"]
    if all(letters[index] == UNNAMED for index in space):
        for index, letter in zip(reversed(space), "xyz", strict=False):
            letters[index] = letter
    return "".join(letter if letters.count(letter) == 1 else UNNAMED for letter in letters)


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, 2)
