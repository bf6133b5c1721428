"""Zarr arrays, of version 2 or 3."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tilert.dtypes import TEXT, DType
from tilert.errors import InputError
from tilert.region import Shape, ceil_div
from tilert.storage.arrays import check_type, chosen, saved_type
from tilert.storage.atomic import uninterrupted
from tilert.storage.chunked import Chunks, ChunkSink
from tilert.storage.faults import imported
from tilert.storage.format import FormatWriter
from tilert.storage.metadata import Described
from tilert.storage.piecewise import PIECE_BYTES, PIECE_COPIES

_METADATA = ("zarr.json", ".zarray", ".zgroup")


def is_store(path: Path) -> bool:
    """Whether it is the folder of a Zarr array or group, whatever its name."""
    return path.is_dir() and any((path / name).is_file() for name in _METADATA)


def is_replaceable(folder: Path) -> bool:
    """Whether replacing it would lose one Zarr array at most."""
    try:
        return bool(json.loads((folder / "zarr.json").read_bytes())["node_type"] == "array")
    except (OSError, ValueError, LookupError, TypeError):
        return (folder / ".zarray").is_file() or not any(folder.iterdir())


def open_array(path: Path, name: str | None) -> Any:
    """Opens an array for reading. Of a group, the array that is called `name`, or the only one."""
    if not is_store(path):
        raise InputError(f"it is not a Zarr array: it has no {' or '.join(_METADATA[:2])}")
    zarr = import_zarr()
    found = zarr.open(path, mode="r")
    if isinstance(found, zarr.Group):
        found = found[chosen(sorted(found.array_keys()), name)]
    check_type(found.dtype)
    return found


def import_zarr() -> Any:
    return imported("zarr", "Zarr", "large")


def read(path: Path, name: str | None) -> Described:
    return Described(Chunks(open_array(path, name)))


class ZarrWriter(FormatWriter):
    def chunks(self, name: str, shape: Shape, dtype: DType) -> Shape:
        return _chunk_shape(shape, saved_type(dtype).itemsize)

    def slot(self, name: str, shape: Shape, dtype: DType) -> ChunkSink:
        create = partial(
            import_zarr().create_array,
            self.hidden,
            shape=shape,
            dtype=str if dtype == TEXT else saved_type(dtype),
            chunks=self.chunks(name, shape, dtype),
        )
        return ChunkSink(uninterrupted(create), self.path)

    def finish(self) -> None:
        """There is nothing to flush, since each chunk was written as a file of its own."""


def _chunk_shape(shape: Shape, itemsize: int) -> Shape:
    """Chunks for a new array: about as long on each axis, and no larger than a piece."""
    sizes = [max(size, 1) for size in shape]
    while np.prod(sizes, dtype=float) * itemsize > PIECE_BYTES // PIECE_COPIES:
        longest = sizes.index(max(sizes))
        sizes[longest] = ceil_div(1 << (sizes[longest] - 1).bit_length(), 2)
    return tuple(sizes)
