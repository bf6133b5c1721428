"""Handles, by which the operators that read and write files find their arrays.

A plan knows only an array's shape and chunks, and so serves many files. The array itself comes with
each run as one more input, its handle: a token, and for workers a pickle.
"""

import pickle
import secrets
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tilert.dtypes import DType
from tilert.errors import InputError
from tilert.region import Array, Shape, Tile
from tilert.storage.atomic import uninterrupted
from tilert.storage.boxes import Box, sizes, with_shape
from tilert.storage.faults import failing_to
from tilert.storage.piecewise import boxes
from tilert.storage.served import Served

HANDLE_BYTES = 16 << 10
TOKEN_BYTES = 16
BATCH_BYTES = 256 << 10
"""Smaller chunks go several to a call, since Zarr takes a millisecond for one."""

_here: dict[bytes, "OpenArray"] = {}
"""The arrays of this process's own runs, by their token."""


class OpenArray(NamedTuple):
    """A chunked array, for tiles of a tensor that has its shape but for axes of size 1."""

    array: Any
    shape: Shape
    dtype: DType
    chunks: Shape
    place: str
    """What messages call it."""
    checks: tuple[Callable[[Array], object], ...] = ()
    """Functions that see all cells that are read, and may raise."""

    def read(self, tile: Tile) -> None:
        for box, cells in self._batches(tile):
            with failing_to("read", self.place):
                if (piece := np.asarray(self.array[box])).shape != cells.shape:
                    raise InputError(f"a slice of shape {cells.shape} came back as {piece.shape}")
            for check in self.checks:
                check(piece)
            np.copyto(cells, piece, casting="unsafe")

    def write(self, tile: Tile) -> None:
        """Stores a tile of whole chunks."""

        def store() -> None:
            for box, cells in self._batches(tile):
                self.array[box] = cells.astype(self.dtype, order="C")

        with failing_to("write", self.place):
            uninterrupted(store)  # Zarr writes in threads, which an interrupt would leave running.

    def _batches(self, tile: Tile) -> Iterator[tuple[Box, Array]]:
        """Boxes of the array, of a few chunks each, with the tile's views of them."""
        spans = tuple(slice(*tile.bounds(axis)) for axis in range(len(tile.whole)))
        box = with_shape(spans, tile.whole, self.shape)
        cells: Any = tile.data.reshape(sizes(box))
        origin = [cut.start for cut in box]
        for part in boxes(cells.shape, self.dtype.itemsize, self.chunks, BATCH_BYTES):
            pairs = zip(part, origin, strict=True)
            yield tuple(slice(x.start + at, x.stop + at) for x, at in pairs), cells[*part, ...]


@contextmanager
def handle_for(opened: OpenArray, *, is_portable: bool, for_workers: bool) -> Iterator[Array]:
    """A handle that is valid within the block."""
    token, packed = secrets.token_bytes(TOKEN_BYTES), b""
    with ExitStack() as stack:
        if for_workers:
            packed = zlib.compress(pickle.dumps(opened)) if is_portable else b""
            if not 0 < len(packed) <= HANDLE_BYTES - TOKEN_BYTES:
                served = opened._replace(array=stack.enter_context(Served(opened.array)))
                packed = zlib.compress(pickle.dumps(served))
        _here[token] = opened
        stack.callback(_here.pop, token)
        yield np.frombuffer((token + packed).ljust(HANDLE_BYTES, b"\0"), np.uint8)


def array_of(handle: Array) -> OpenArray:
    contents = handle.tobytes()
    return _here.get(contents[:TOKEN_BYTES]) or _unpacked(contents)


@lru_cache(8)
def _unpacked(contents: bytes) -> OpenArray:
    """A worker keeps the latest arrays, since one may have parsed a large index of its tiles."""
    opened: OpenArray = pickle.loads(zlib.decompressobj().decompress(contents[TOKEN_BYTES:]))
    return opened
