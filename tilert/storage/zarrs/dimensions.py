"""The letters of axes, from the names that Zarr, OME-Zarr and xarray give to dimensions."""

from collections.abc import Iterable

from tilert.storage.metadata import UNNAMED

_NAMES = {
    "b": "batch",
    "t": "time times timepoint frame frames",
    "c": "channel channels ch band bands rgb rgba",
    "z": "depth plane planes slice slices",
    "y": "lat latitude northing row rows height",
    "x": "lon long longitude easting col cols column columns width",
}
_LETTERS = {name: letter for letter, names in _NAMES.items() for name in (letter, *names.split())}


def letter_of(name: object) -> str:
    """The letter for a dimension's name, in either case, or UNNAMED if the name is not known."""
    return _LETTERS.get(str(name).strip().lower(), UNNAMED)


def axes_of(names: Iterable[object]) -> str:
    """The letters for all of an array's dimensions. It is empty unless each has one of its own."""
    axes = "".join(map(letter_of, names))
    return axes if UNNAMED not in axes and len(set(axes)) == len(axes) else ""
