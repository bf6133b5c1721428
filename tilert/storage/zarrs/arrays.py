"""Zarr arrays, of version 2 or 3, on a local disk."""

import json
import os
import re
from functools import partial
from pathlib import Path
from typing import Any

from tilert.dtypes import TEXT, DType, kind
from tilert.errors import InputError
from tilert.region import Shape
from tilert.storage.arrays import saved_type
from tilert.storage.atomic import uninterrupted
from tilert.storage.chunked import ChunkSink
from tilert.storage.format import FormatWriter
from tilert.storage.zarrs.chunking import chunk_shape
from tilert.storage.zarrs.multiscales import levels_of, ome_attributes
from tilert.storage.zarrs.nodes import import_zarr as import_zarr
from tilert.storage.zarrs.nodes import is_store as is_store
from tilert.storage.zarrs.reading import find_array

OME_SUFFIX = ".ome.zarr"

_GROUP_FILES = ("zarr.json", ".zgroup", ".zattrs", ".zmetadata")
_TEMPORARY = re.compile(r"\.[0-9a-f]{32}\.partial$")
"""Zarr writes each file under a name with this ending, and then renames it."""


def is_replaceable(folder: Path) -> bool:
    """Whether replacing it would lose one Zarr array at most, or the levels of one image.

    An image must have the suffix of OME-Zarr, since a bare array would take its place otherwise.
    """
    if _is_array(folder) or not any(folder.iterdir()):
        return True
    return folder.name.lower().endswith(OME_SUFFIX) and _is_lone_image(folder)


def _is_array(folder: Path) -> bool:
    return _document(folder / "zarr.json").get("node_type") == "array" or (
        (folder / ".zarray").is_file()
    )


def _is_lone_image(folder: Path) -> bool:
    attributes = _document(folder / "zarr.json").get("attributes") or _document(folder / ".zattrs")
    try:
        (levels,) = levels_of(ome_attributes(attributes))
    except (ValueError, TypeError, AttributeError):
        return False
    paths = {level.path for level in levels}
    members = (x for x in folder.iterdir() if x.name not in _GROUP_FILES)
    return all(member.name in paths and _is_array(member) for member in members)


def _document(path: Path) -> dict[str, Any]:
    """The contents of a file of metadata, which are empty if it is missing or damaged."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def open_array(path: Path, name: str | None) -> Any:
    """Opens an array for reading.

    Of an OME-Zarr image it is the finest level, and of another group the array that is called
    `name`, or the only one.
    """
    return find_array(path, name).array


class ZarrWriter(FormatWriter):
    """Writes a bare array. If `hidden` holds an unfinished one, it goes on with that."""

    def chunks(self, name: str, shape: Shape, dtype: DType) -> Shape:
        return chunk_shape(shape, saved_type(dtype).itemsize, self.metadata.axes)

    def slot(self, name: str, shape: Shape, dtype: DType) -> ChunkSink:
        return self._sink(self.hidden, shape, dtype, self.chunks(name, shape, dtype))

    def finish(self) -> None:
        """Removes what killed writes have left. Each chunk is a file, so none is to be flushed."""
        for folder, _, names in os.walk(self.hidden):
            for name in filter(_TEMPORARY.search, names):
                Path(folder, name).unlink(missing_ok=True)

    def _sink(
        self, folder: Path, shape: Shape, dtype: DType, chunks: Shape, names: str = ""
    ) -> ChunkSink:
        """Creates the array in `folder`, or opens the one that is there. `names` are its axes."""
        zarr, folder = import_zarr(), folder.absolute()
        if not is_store(folder):
            create = partial(
                zarr.create_array,
                folder,
                shape=shape,
                dtype=str if dtype == TEXT else saved_type(dtype),
                chunks=chunks,
                dimension_names=tuple(names) or None,
            )
            return ChunkSink(uninterrupted(create), self.path)
        array = zarr.open_array(folder, mode="r+")
        held = TEXT if kind(array.dtype) == "t" else array.dtype
        if (array.shape, array.chunks, held) != (tuple(shape), chunks, saved_type(dtype)):
            raise InputError(f"{self.hidden} holds part of another result; remove it")
        return ChunkSink(array, self.path)
