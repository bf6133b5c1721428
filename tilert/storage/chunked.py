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
from functools import partial
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from tilert.dtypes import TEXT, kind
from tilert.errors import InputError
from tilert.region import Array, Shape
from tilert.storage.atomic import uninterrupted
from tilert.storage.faults import failing_to, warn_if_notable
from tilert.storage.piecewise import PIECE_BYTES, PIECE_COPIES, Box, Pieces, Sink, Source, boxes
from tilert.storage.stamps import Stamp


def is_chunked(value: Any) -> bool:
    """Whether it is a Zarr array, or is chunked like one. This does not import zarr."""
    chunks = getattr(value, "chunks", None)
    return isinstance(chunks, tuple) and all(isinstance(size, int) for size in chunks)


def folder_of(array: Any) -> Path | None:
    """The folder of a Zarr array, or None if it is not on a local disk."""
    root = getattr(getattr(array, "store", None), "root", None)
    return root / array.path if isinstance(root, Path) else None


def chunks_under(box: Box, chunks: Shape, shape: Shape) -> Iterator[tuple[Shape, Box]]:
    """The chunks that a box touches, each as its index on the grid of chunks and its own box."""
    ranges = (range(x.start // n, -(-x.stop // n)) for x, n in zip(box, chunks, strict=True))
    for index in product(*ranges):
        axes = zip(index, chunks, shape, strict=True)
        yield index, tuple(slice(at * n, min((at + 1) * n, size)) for at, n, size in axes)


class Chunks(Source):
    """A chunked array as an input."""

    def __init__(self, array: Any, place: object = None) -> None:
        """`place` is what messages call it. If it is a Path, that is the array's file."""
        is_text = kind(array.dtype) == "t"
        super().__init__(tuple(array.shape), TEXT if is_text else array.dtype)
        self._array, self._folder = array, folder_of(array)
        self.path = self._folder or (place if isinstance(place, Path) else None)
        self.place = place or self._folder or "a chunked array"
        self._first_fingerprint: list[int] = []
        """Filled by the first read. It is a list so that reshaped copies share it."""

    def pieces(self) -> Pieces:
        """Raises if chunks change meanwhile. Zarr itself reads a removed one as fill values."""
        place = self.place
        _warn_of_huge_chunks(self._array, place)
        with failing_to("read", place):
            if self._folder and not self._first_fingerprint:
                self._first_fingerprint.append(_fingerprint(self._folder))
            for box in boxes(self._stored_shape, self.dtype.itemsize, self._array.chunks):
                yield box, np.asarray(self._array[box])
            if self._folder and _fingerprint(self._folder) != self._first_fingerprint[0]:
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
