"""Keeps the finished chunks of a Zarr result, so that a run that was killed can go on from them.

The folder NAME.partial holds the unfinished result, what it is being made from, and a ledger with
the checksum of each chunk that has been written. A chunk counts as finished only if it still has
that checksum, so neither a kill nor a power cut can leave a wrong one. The folder is disposable.
"""

import json
import os
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np

from tilert.dtypes import DType
from tilert.errors import InputError
from tilert.region import Array, Shape, ceil_div
from tilert.storage.atomic import Replacement, replacing
from tilert.storage.boxes import Box, whole, within
from tilert.storage.chunked import ChunkSink, chunks_under
from tilert.storage.format import FormatWriter

Identity = Mapping[str, str]
"""A text for each thing that a result depends on, under the name that messages call that thing."""

_IDENTITY, _LEDGER, _RESULT = "identity.json", "ledger", "result"
_ENTRY = np.dtype("<u8")


class ResumingWriter(FormatWriter):
    """Has a Zarr format's writer work in NAME.partial, which stays if the run fails."""

    def __init__(self, inner: FormatWriter, identity: Identity) -> None:
        super().__init__(inner.path, inner.metadata)
        self._inner, self._identity = inner, dict(identity)
        self._folder = self._target.with_name(f"{self._target.name}.partial")
        inner.hidden = self._folder / _RESULT

    def slot(self, name: str, shape: Shape, dtype: DType) -> "ResumableSink":
        chunks, ledger = self._inner.chunks(name, shape, dtype), self._folder / _LEDGER
        assert chunks is not None
        self._enter_folder(self._identity | {"result's layout": f"{shape} {dtype} {chunks}"})
        if not ledger.exists():  # The array may be half made.
            _remove(self._inner.hidden)
        sink = self._inner.slot(name, shape, dtype)
        assert isinstance(sink, ChunkSink)
        grid = tuple(map(ceil_div, shape, chunks))
        if not ledger.exists():
            with replacing(ledger) as file:
                file.write(np.zeros(grid, _ENTRY).tobytes())
        return ResumableSink(_Recorded(sink.array, ledger, grid), sink.place)

    def finish(self) -> None:
        self._inner.finish()

    def publish(self) -> None:
        self._inner.publish()
        _remove(self._folder)

    def discard(self) -> None:
        """The unfinished work is kept."""

    def _enter_folder(self, identity: dict[str, str]) -> None:
        """Keeps the folder if it is for the same result, and else makes a new one."""
        if self._folder.exists():
            try:
                kept = dict(json.loads((self._folder / _IDENTITY).read_bytes()))
            except (OSError, ValueError, TypeError):
                raise InputError(f"{self._folder} is not tilert's; move it away") from None
            if not (changed := [what for what in identity if kept.get(what) != identity[what]]):
                return
            message = f"{self._folder} cannot be resumed, since the {changed[0]} has changed"
            warnings.warn(f"{message}; starting again", RuntimeWarning, 2)
            _remove(self._folder)
        new = Replacement(self._folder)
        new.hidden.mkdir()
        with replacing(new.hidden / _IDENTITY) as file:
            file.write(json.dumps(identity).encode())
        new.publish()


class ResumableSink(ChunkSink):
    """A sink of which only the missing chunks need to be written."""

    array: "_Recorded"

    def missing(self) -> Array:
        """For each chunk, whether it is still to be written. This reads the finished ones."""
        return self.array.missing()


class _Recorded:
    """A Zarr array that enters each chunk in the ledger once it has written it."""

    is_portable = True

    def __init__(self, array: Any, ledger: Path, grid: Shape) -> None:
        self._array, self._ledger, self._grid = array, ledger, grid
        self.shape, self.dtype, self.chunks = array.shape, array.dtype, array.chunks
        self.store, self.path = array.store, array.path

    def __setitem__(self, box: Box, cells: Any) -> None:
        self._array[box] = cells
        with self._ledger.open("r+b", buffering=0) as file:
            for index, own in chunks_under(box, self.chunks, self.shape):
                part = cells[*within(own, box), ...]
                file.seek(_ENTRY.itemsize * int(np.ravel_multi_index(index, self._grid)))
                file.write(_checksum(part).to_bytes(_ENTRY.itemsize, "little"))

    def missing(self) -> Array:
        entries, missing = np.fromfile(self._ledger, _ENTRY), np.ones(self._grid, bool)
        chunks = chunks_under(whole(self.shape), self.chunks, self.shape)
        for entry, (index, box) in zip(entries.tolist(), chunks, strict=False):
            with suppress(Exception):  # A codec may raise anything for a chunk that is cut off.
                missing[index] = not entry or entry != _checksum(self._array[box])
        return missing


def _checksum(cells: Array) -> int:
    """It is never 0, which stands for a chunk that has not been written."""
    return 1 << 32 | crc32(np.asarray(cells).tobytes())


def _remove(folder: Path) -> None:
    """Removes a folder so that it goes all at once."""
    gone = Replacement(folder)
    if os.path.lexists(folder):
        folder.rename(gone.hidden)
        gone.discard()
