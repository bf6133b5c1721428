"""Reads and writes Zarr arrays, in folders that the client and all of Dask's workers can reach."""

import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np

from tilert import storage
from tilert.errors import InputError
from tilert.ops.base import TensorSpec
from tilert.region import Array, Shape, round_up
from tilert.session.destinations import FileDestination
from tilert.storage.chunked import ChunkSink, folder_of
from tilert.storage.faults import failing_to
from tilert.storage.resuming import ResumableSink
from tilert.storage.zarrs.arrays import is_store, open_array

READ_BYTES = 4 << 20
"""Smaller chunks are read several to a task, since a task costs Dask about a millisecond."""


class _Folder:
    """A Zarr array that is opened anew for each access. Messages call it `shown`.

    Zarr itself would take a missing folder for a blank array.
    """

    def __init__(self, path: Path, name: str, shown: Path) -> None:
        self._path, self._name, self._shown = path.resolve(), name, shown
        with failing_to("read", shown):
            array = open_array(self._path, name)
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, array.ndim
        self.chunks = array.chunks
        self.token = secrets.token_hex(16)
        """Query planning names an array by its pickle, which must differ as the contents may."""

    def __getitem__(self, box: Any) -> Array:
        with failing_to("read", self._shown):
            return np.asarray(open_array(_reached(self._path), self._name)[box])


class _Unfinished:
    """An output that is still hidden.

    A task can outlive a failed run, which has removed the folder. It must not bring that back.
    """

    def __init__(self, sink: ChunkSink) -> None:
        folder = folder_of(sink.array)
        assert folder
        self._array, self._place, self._folder = sink.array, sink.place, folder
        self._hidden = folder.parent if sink.array.path else folder  # An image has a level inside.
        self.chunks, self._dtype = sink.chunks, sink.dtype

    def __setitem__(self, box: Any, cells: Array) -> None:
        with failing_to("write", self._place):
            _reached(self._folder)
            try:
                self._array[box] = cells.astype(self._dtype, copy=False)
            finally:
                if not is_store(self._folder):
                    shutil.rmtree(self._hidden, ignore_errors=True)


def _reached(folder: Path) -> Path:
    if not folder.is_dir():
        raise InputError(f"a Dask worker does not find {folder}; all must share its disk")
    return folder


def read_zarr(path: Path, name: str) -> Any:
    """A Dask array of a Zarr folder. Of a group, the array called `name`, or the only one."""
    if not storage.is_zarr(path):
        raise InputError(f"Dask's workers read Zarr arrays, and {path} is not one")
    return read_chunked(_Folder(path, name, path))


def read_chunked(array: Any, shown: Path | None = None) -> Any:
    """A Dask array of an opened Zarr array, or of another that is sliced like one."""
    if (path := folder_of(array)) is not None:
        array = _Folder(path, "", shown or path)
    return da.from_array(
        array,
        chunks=_merged(array.chunks, array.shape, array.dtype.itemsize),
        name=f"read_zarr-{secrets.token_hex(16)}",
        meta=np.empty((0,) * len(array.shape), array.dtype),
        inline_array=isinstance(array, _Folder),
    )


def _merged(chunk: Shape, shape: Shape, itemsize: int) -> Shape:
    """The shape that one task reads: whole chunks, up to READ_BYTES, about as long on each axis."""
    sizes = list(chunk)
    while 2 * prod(sizes) * itemsize <= READ_BYTES:
        if not (short := [axis for axis, size in enumerate(sizes) if size < shape[axis]]):
            break
        axis = min(short, key=sizes.__getitem__)
        sizes[axis] = min(2 * sizes[axis], shape[axis])
    return tuple(sizes)


@contextmanager
def writing_zarr(arrays: Mapping[Any, Any]) -> Iterator[list[Any]]:
    """Lazy writes, for the block to compute. The files appear if it succeeds.

    A key is a path or a FileDestination.
    """
    with storage.Writer() as writer:
        writes = []
        for place, array in arrays.items():
            destination = (
                place if isinstance(place, FileDestination) else FileDestination(place, "")
            )
            sink = destination.slot(writer, TensorSpec(array.shape, array.dtype))
            assert isinstance(sink, ChunkSink)
            if array.size:
                target = _Unfinished(sink)
                blocks = _writing(array, target)
                writes += (
                    _missing(blocks, array, sink) if isinstance(sink, ResumableSink) else [blocks]
                )
        yield writes
        writer.publish()


def _missing(writes: Any, array: Any, sink: ResumableSink) -> list[Any]:
    """Those of the writing tasks that have a chunk which is not finished."""
    missing = sink.missing()
    for axis, size in enumerate(_task_sizes(array, sink.chunks)):
        first_chunks = range(0, missing.shape[axis], size // sink.chunks[axis])
        missing = np.logical_or.reduceat(missing, first_chunks, axis)
    return list(writes.to_delayed()[missing]) if not missing.all() else [writes]


def _task_sizes(array: Any, chunks: Shape) -> Shape:
    return tuple(map(round_up, map(max, array.chunks), chunks))


def _writing(array: Any, folder: _Unfinished) -> Any:
    """A lazy array whose tasks each write whole Zarr chunks, so that no two write the same one.

    Dask's own `store` is missing where `array.query-planning` is switched on.
    """
    sizes = _task_sizes(array, folder.chunks)
    source = array.rechunk(sizes) if sizes else array
    return source.map_blocks(
        _write_chunk,
        folder=folder,
        sizes=sizes,
        chunks=(1,) * array.ndim,
        meta=np.empty((0,) * array.ndim, bool),
    )


def _write_chunk(cells: Array, folder: _Unfinished, sizes: Shape, block_id: Shape) -> Array:
    axes = zip(block_id, sizes, cells.shape, strict=True)
    folder[tuple(slice(n * size, n * size + count) for n, size, count in axes)] = cells
    return np.ones((1,) * cells.ndim, bool)
