"""Arrays that are read and written by slicing, a chunk at a time: Zarr's, and any like them.

Such an array has `shape`, `dtype` and `chunks`. It is indexed with a tuple of one slice for each
axis, without steps. Any box may be read. A box that is written is made of whole chunks, and may be
written again after a worker's death.

An array with a true `is_portable` is pickled and sent to the workers, which then use it side by
side. Its pickle should be small, and it should keep no file open. Any other array stays in the
calling process, which uses it for the workers.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from math import prod
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np

from tilert.dtypes import TEXT, DType, kind
from tilert.errors import InputError
from tilert.region import Array, Shape, ceil_div
from tilert.storage.atomic import uninterrupted
from tilert.storage.boxes import Box, halved_to, whole
from tilert.storage.faults import failing_to, imported, warn_if_notable
from tilert.storage.guard import unchanged
from tilert.storage.handles import OpenArray
from tilert.storage.piecewise import PIECE_BYTES, PIECE_COPIES, Pieces, Sink, Source, boxes_within
from tilert.storage.stamps import Stamp


def is_chunked(value: Any) -> bool:
    """Whether it is a Zarr array, or is chunked like one. This does not import zarr."""
    chunks = getattr(value, "chunks", None)
    return isinstance(chunks, tuple) and all(isinstance(size, int) for size in chunks)


def is_array_like(value: Any) -> bool:
    """Whether it has a shape, a type of NumPy's and slicing, without being NumPy's own."""
    if isinstance(value, np.ndarray | np.generic) or not hasattr(value, "shape"):
        return False
    has_slices = hasattr(value, "__getitem__") or hasattr(value, "__setitem__")
    return has_slices and isinstance(getattr(value, "dtype", None), np.dtype | str | type)


def is_read_by_slices(value: Any) -> bool:
    """Whether an input is better read piece by piece than converted to an array whole."""
    if not is_array_like(value):
        return False
    is_large = prod(value.shape) * np.dtype(value.dtype).itemsize > PIECE_BYTES
    return is_chunked(value) or is_large or not hasattr(value, "__array__")


def chunks_of(array: Any) -> Shape:
    """An array's chunks. Dask and xarray list all their sizes, and other arrays may have none."""
    shape, given = tuple(map(int, array.shape)), getattr(array, "chunks", None)
    if isinstance(given, tuple) and len(given) == len(shape):
        return tuple(max(int(np.max(size, initial=1)), 1) for size in given)
    cells = PIECE_BYTES // PIECE_COPIES // max(np.dtype(array.dtype).itemsize, 1)
    return halved_to(tuple(max(size, 1) for size in shape), cells)


def is_portable(array: Any) -> bool:
    """A Zarr array is portable if other processes see the same store: on a disk, or at a server."""
    if (declared := getattr(array, "is_portable", None)) is not None:
        return bool(declared)
    store: Any = getattr(array, "store", None)
    if type(store).__name__ == "FsspecStore":
        return "memory" not in store.fs.protocol
    return type(store).__name__ == "LocalStore"


def folder_of(array: Any) -> Path | None:
    """The folder of a Zarr array, or None if it is not on a local disk."""
    root = getattr(getattr(array, "store", None), "root", None)
    return root / array.path if isinstance(root, Path) else None


def _rooted(array: Any) -> Any:
    """A Zarr array at a relative path, opened at its absolute one. Workers may be elsewhere."""
    if (folder := folder_of(array)) is None or folder.is_absolute():
        return array
    mode = "r" if array.read_only else "r+"
    return imported("zarr", "Zarr", "large").open_array(folder.absolute(), mode=mode)


def chunks_under(box: Box, chunks: Shape, shape: Shape) -> Iterator[tuple[Shape, Box]]:
    """The chunks that a box touches, each as its index on the grid of chunks and its own box."""
    ranges = (range(x.start // n, ceil_div(x.stop, n)) for x, n in zip(box, chunks, strict=True))
    for index in product(*ranges):
        axes = zip(index, chunks, shape, strict=True)
        yield index, tuple(slice(at * n, min((at + 1) * n, size)) for at, n, size in axes)


class Chunks(Source):
    """A chunked array as an input. It is staged piece by piece, or else read through a handle."""

    def __init__(self, array: Any, place: object = None) -> None:
        """`place` is what messages call it. If it is a Path, that is the array's file."""
        dtype = np.dtype(array.dtype)
        super().__init__(tuple(map(int, array.shape)), TEXT if kind(dtype) == "t" else dtype)
        self.array, self.chunks, self._folder = array, chunks_of(array), folder_of(array)
        self.path = self._folder or (place if isinstance(place, Path) else None)
        self.place = place or self._folder or f"the {type(array).__name__}"
        self._first_fingerprint: list[int] = []
        """Filled by the first read. It is a list so that reshaped copies share it."""

    def pieces(self) -> Pieces:
        _warn_of_huge_chunks(self.chunks, self.dtype, self.place)
        with self.unchanged():
            yield from self._pieces_over(whole(self._stored_shape))

    def _pieces_over(self, box: Box) -> Pieces:
        with failing_to("read", self.place):
            for part in boxes_within(box, self.dtype.itemsize, self.chunks):
                yield part, np.asarray(self.array[part])

    def opened(self) -> OpenArray:
        shape, place = self._stored_shape, str(self.place)
        return OpenArray(_rooted(self.array), shape, self.dtype, self.chunks, place, self._checks)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raises if its files change in the block. Zarr reads a removed chunk as fill values."""
        with failing_to("read", self.place):
            if self._folder and not self._first_fingerprint:
                self._first_fingerprint.append(fingerprint(self._folder))
        with unchanged(self.stamps):
            yield
        with failing_to("read", self.place):
            if self._folder and fingerprint(self._folder) != self._first_fingerprint[0]:
                raise InputError("it changed while it was read; run again once it is written")


def fingerprint(folder: str | Path) -> int:
    """A number that changes when a file below `folder` is added, removed or written.

    It is a sum, so it depends on no order and takes no memory for each file.
    """
    with os.scandir(folder) as entries:
        return sum(
            fingerprint(x.path) if x.is_dir() else crc32(ascii((x.name, Stamp.of(x))).encode())
            for x in entries
        )


def _warn_of_huge_chunks(chunks: Shape, dtype: DType, place: object) -> None:
    warn_if_notable(
        prod(chunks) * dtype.itemsize,
        f"{place} has chunks of shape {chunks}, and each is held whole, outside the memory "
        "limit; use smaller chunks",
    )


class ChunkSink(Sink):
    """A chunked array as an output. It is filled from a staged copy, or else through a handle."""

    def __init__(self, array: Any, place: object) -> None:
        """`place` is what messages call it."""
        self.array, self.place = array, place
        self.shape, self.dtype = tuple(map(int, array.shape)), np.dtype(array.dtype)
        self.chunks: Shape = getattr(array, "shards", None) or chunks_of(array)
        """Zarr assembles a shard in memory, and would rewrite it for each part that it is given."""

    @property
    def shard_bytes(self) -> int:
        """The memory that `write_from` takes beyond a piece's, if the array is sharded."""
        if not getattr(self.array, "shards", None):
            return 0
        cells = prod(map(min, self.chunks, self.shape))
        return max(PIECE_COPIES * cells * self.dtype.itemsize - PIECE_BYTES, 0)

    def opened(self) -> OpenArray:
        return OpenArray(_rooted(self.array), self.shape, self.dtype, self.chunks, str(self.place))

    def write_from(self, source: Array) -> None:
        _warn_of_huge_chunks(chunks_of(self.array), self.dtype, self.place)
        with failing_to("write", self.place):
            for box, piece in self._pieces(source.reshape(self.shape), self.dtype, self.chunks):
                # Zarr writes in threads of its own, which an interrupt here would leave running.
                uninterrupted(partial(self.array.__setitem__, box, piece))
