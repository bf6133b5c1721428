"""Finds the array that a path or a URL stands for, and what is known of its axes."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from tilert.errors import InputError
from tilert.storage.arrays import check_type, chosen
from tilert.storage.chunked import Chunks
from tilert.storage.metadata import Described, Metadata
from tilert.storage.urls import Location, Url
from tilert.storage.zarrs.dimensions import axes_of
from tilert.storage.zarrs.multiscales import Level, levels_of, ome_attributes
from tilert.storage.zarrs.nodes import import_zarr, is_group, open_node, optional_node

LEVEL_DEPTH = 2
"""How many folders below its image a level may lie. Some writers use paths like `scale0/image`."""


class Found(NamedTuple):
    array: Any
    place: Location
    """The array's own folder."""
    level: Level | None = None
    """It is given if the array was reached through the group of its image."""


def read(place: Location, name: str | None) -> Described:
    array, folder, level = find_array(place, name)
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    axes = axes_of(names) if isinstance(names, list | tuple) and len(names) == array.ndim else ""
    metadata = Metadata(axes=axes)
    if level := level or _level_at(folder):
        metadata = level.metadata(array.ndim, axes, place)
        image = _ancestor(folder, level.path.count("/") + 1)
        if image.parent.name == "labels" and not image.name.lower().endswith(".zarr"):
            metadata = replace(metadata, is_labels=True)
    return Described(Chunks(array, place), metadata)


def find_array(place: Location, name: str | None) -> Found:
    """Of an OME-Zarr image, the finest level. Of a plain group, that `name`, or the only array."""
    if (node := open_node(place)) is None:
        raise InputError("it is not a Zarr array: it has no zarr.json or .zarray")
    found = _find_in_group(node, place, name) if is_group(node) else Found(node, place)
    check_type(found.array.dtype)
    return found


def _find_in_group(group: Any, place: Location, name: str | None) -> Found:
    attributes = ome_attributes(group.attrs.asdict())
    if images := levels_of(attributes):
        level = images[0][0]
        return Found(_array_in(place, level.path), place / level.path, level)
    if paths := _image_paths(attributes, place):
        if len(paths) > 1:
            raise InputError(f"it holds several images; name one, such as {place / paths[0]}")
        if (inner := _node_in(place, paths[0])) is None or not is_group(inner):
            raise InputError(f'it lacks its image "{paths[0]}"')
        return _find_in_group(inner, place / paths[0], name)
    key = _key_by_url(group, place, name) if isinstance(place, Url) else None
    key = key or chosen(sorted(group.array_keys()), name)
    return Found(_array_in(place, key), place / key)


def _node_in(place: Location, path: str) -> Any:
    """The node at a path that a group's attributes give, or None unless it is below that group."""
    steps = PureWindowsPath(path)  # It takes both kinds of slash, and knows drives.
    is_below = steps.parts and not steps.anchor and ".." not in steps.parts
    return open_node(place / path) if is_below else None


def _array_in(place: Location, path: str) -> Any:
    if (array := _node_in(place, path)) is None or is_group(array):
        raise InputError(f'it lacks its array "{path}"')
    return array


def _image_paths(attributes: Mapping[str, Any], place: Location) -> list[str]:
    """The images in a well, a group of labels, or a file of bioformats2raw. A plate is an error."""
    if wells := _paths(attributes.get("plate"), "wells"):
        fields = _paths(_attributes_at(place / wells[0]).get("well"), "images")
        field = place / wells[0] / (fields[0] if fields else "0")
        raise InputError(f"it is a plate; name one image of a well, such as {field}")
    if "bioformats2raw.layout" in attributes:
        if series := _attributes_at(place / "OME").get("series"):
            return [str(path) for path in series]
        return ["0"] if optional_node(place / "1") is None else ["0", "1"]
    if place.name == "labels" and isinstance(labels := attributes.get("labels"), list):
        return [str(path) for path in labels]
    return _paths(attributes.get("well"), "images")


def _attributes_at(place: Location) -> Mapping[str, Any]:
    """The OME attributes of a group, which are empty if there is no group."""
    node = optional_node(place)
    return {} if node is None else ome_attributes(node.attrs.asdict())


def _paths(holder: object, key: str) -> list[str]:
    return [str(x["path"]) for x in holder.get(key, ())] if isinstance(holder, dict) else []


def _key_by_url(group: Any, url: Url, name: str | None) -> str:
    """Picks an array of a group that cannot be listed, by name or from consolidated metadata."""
    if name and optional_node(url / name) is not None:
        return name
    version = group.metadata.zarr_format
    try:
        listed = import_zarr().open_consolidated(group.store, mode="r", zarr_format=version)
    except (ValueError, PermissionError):
        raise InputError(f"it is a group; name one of its arrays, as in {url}/NAME") from None
    return chosen(sorted(listed.array_keys()), name)


def _level_at(folder: Location) -> Level | None:
    """The level that an array is of an image around it. A `.zarr` has nothing around it."""
    inner, path = _ancestor(folder, 0), ""
    for _ in range(LEVEL_DEPTH):
        if inner.name.lower().endswith(".zarr") or not inner.name:
            break
        inner, path = inner.parent, f"{inner.name}/{path}".rstrip("/")
        with suppress(ValueError, TypeError):  # An array still opens inside a damaged group.
            for level in chain(*levels_of(_attributes_at(inner))):
                if level.path == path:
                    return level
    return None


def _ancestor(place: Location, steps: int) -> Location:
    place = place.resolve() if isinstance(place, Path) else place
    for _ in range(steps):
        place = place.parent
    return place
