"""Zarr arrays, and others that are sliced like them. Each chunk is read or written once."""

import json
import os
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from tilert.dtypes import TEXT, DType, kind
from tilert.errors import InputError
from tilert.region import Array, Shape, ceil_div
from tilert.storage.arrays import check_type, chosen, saved_type
from tilert.storage.atomic import FormatWriter, uninterrupted
from tilert.storage.faults import EXTRA, failing_to, warn_if_notable
from tilert.storage.piecewise import PIECE_BYTES, PIECE_COPIES, Pieces, Sink, Source, boxes
from tilert.storage.stamps import Stamp

_METADATA = ("zarr.json", ".zarray", ".zgroup")


def is_chunked(value: Any) -> bool:
    """Whether it is a Zarr array, or is chunked like one. This does not import zarr."""
    chunks = getattr(value, "chunks", None)
    return isinstance(chunks, tuple) and all(isinstance(size, int) for size in chunks)


def is_store(path: Path) -> bool:
    """Whether it is the folder of a Zarr array or group, whatever its name."""
    return path.is_dir() and any((path / name).is_file() for name in _METADATA)


def is_replaceable(folder: Path) -> bool:
    """Whether replacing it would lose one Zarr array at most."""
    try:
        return bool(json.loads((folder / "zarr.json").read_bytes())["node_type"] == "array")
    except (OSError, ValueError, LookupError, TypeError):
        return (folder / ".zarray").is_file() or not any(folder.iterdir())


def folder_of(array: Any) -> Path | None:
    """The folder of a Zarr array, or None if it is not on a local disk."""
    root = getattr(getattr(array, "store", None), "root", None)
    return root / array.path if isinstance(root, Path) else None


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
    try:
        import zarr
    except ImportError:
        raise InputError(f"Zarr needs the package zarr: {EXTRA}") from None
    return zarr


class Chunks(Source):
    """A Zarr array as an input, which is read a few chunks at a time."""

    def __init__(self, array: Any) -> None:
        is_text = kind(array.dtype) == "t"
        super().__init__(tuple(array.shape), TEXT if is_text else array.dtype)
        self._array, self.path = array, folder_of(array)
        self._first_fingerprint: list[int] = []
        """Filled by the first read. It is a list so that reshaped copies share it."""

    def pieces(self) -> Pieces:
        """Raises if chunks change meanwhile. Zarr itself reads a removed one as fill values."""
        place = self.path or "a chunked array"
        _warn_of_huge_chunks(self._array, place)
        with failing_to("read", place):
            if self.path and not self._first_fingerprint:
                self._first_fingerprint.append(_fingerprint(self.path))
            for box in boxes(self._stored_shape, self.dtype.itemsize, self._array.chunks):
                yield box, np.asarray(self._array[box])
            if self.path and _fingerprint(self.path) != self._first_fingerprint[0]:
                raise InputError("it changed while it was read; run again once it is written")


def _fingerprint(folder: str | Path) -> int:
    """A number that changes when a file below `folder` is added, removed or written.

    It is a sum, so it depends on no order and takes no memory for each file.
    """
    with os.scandir(folder) as entries:
        return sum(
            _fingerprint(x.path) if x.is_dir() else hash(f"{x.path} {Stamp.of(x)}") for x in entries
        )


def _warn_of_huge_chunks(array: Any, place: object) -> None:
    warn_if_notable(
        prod(array.chunks) * array.dtype.itemsize,
        f"{place} has chunks of shape {array.chunks}, and each is held whole, outside the memory "
        "limit; use smaller chunks",
    )


def shard_write_bytes(array: Any) -> int:
    """The memory that writing to an array takes beyond a piece's, if it is sharded.

    Zarr assembles a shard in memory, and would rewrite all of it for each part that it was given.
    """
    if not (shard := getattr(array, "shards", None)):
        return 0
    cells = prod(map(min, shard, array.shape))
    return max(int(PIECE_COPIES * cells * array.dtype.itemsize) - PIECE_BYTES, 0)


class ChunkSink(Sink):
    """A Zarr array as an output, which is written a few chunks or shards at a time."""

    def __init__(self, array: Any, place: object) -> None:
        """`place` is what messages call it."""
        self._array, self._place = array, place

    def write_from(self, source: Array) -> None:
        array = self._array
        unit = getattr(array, "shards", None) or array.chunks
        _warn_of_huge_chunks(array, self._place)
        with failing_to("write", self._place):
            for box, piece in self._pieces(source.reshape(array.shape), array.dtype, unit):
                # Zarr writes in threads of its own, which an interrupt here would leave running.
                uninterrupted(partial(array.__setitem__, box, piece))


class ZarrWriter(FormatWriter):
    def slot(self, name: str, shape: Shape, dtype: DType) -> Sink:
        create = partial(
            import_zarr().create_array,
            self.hidden,
            shape=shape,
            dtype=str if dtype == TEXT else saved_type(dtype),
            chunks=_chunk_shape(shape, saved_type(dtype).itemsize),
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
