"""Zarr arrays in folders that the client and all of Dask's workers can reach."""

import secrets
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np

from tilert import storage
from tilert.errors import InputError
from tilert.region import Array, round_up
from tilert.storage.chunked import ZarrDraft, import_zarr, open_array
from tilert.storage.faults import failing_to


class _Folder:
    """Opened anew for each access. Zarr itself would take a missing folder for a blank array."""

    def __init__(self, path: Path, name: str, shown: Path) -> None:
        self._path, self._name, self._shown = path.resolve(), name, shown
        with failing_to("read", shown):
            array = open_array(self._path, name)
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, array.ndim
        self.chunks = array.chunks

    def __getitem__(self, box: Any) -> Array:
        with failing_to("read", self._shown):
            return np.asarray(open_array(self._reached(), self._name)[box])

    def __setitem__(self, box: Any, cells: Array) -> None:
        with failing_to("write", self._shown):
            array = import_zarr().open_array(self._reached(), mode="r+")
            array[box] = cells.astype(self.dtype, copy=False)

    def _reached(self) -> Path:
        if not self._path.is_dir():
            raise InputError(f"a Dask worker does not find {self._path}; all must share its disk")
        return self._path


def read_zarr(path: Path, name: str) -> Any:
    """Of a group, the array that is called `name`, or the only one."""
    if not storage.is_zarr(path):
        raise InputError(f"Dask's workers read Zarr arrays, and {path} is not one")
    folder = _Folder(path, name, path)
    return da.from_array(
        folder,
        chunks=folder.chunks,
        name=f"read_zarr-{secrets.token_hex(16)}",
        meta=np.empty((0,) * folder.ndim, folder.dtype),
        inline_array=True,
    )


def write_zarr(arrays: Mapping[Path, Any], scheduler: Any) -> None:
    """Computes the arrays together. No file appears until all are complete."""
    with ExitStack() as stack:
        drafts, sources, folders = [], [], list[Any]()
        for path, array in arrays.items():
            with failing_to("write", path):
                drafts.append(draft := ZarrDraft(path))
                stack.callback(draft.discard)
                draft.slot("", array.shape, array.dtype)
            folders.append(folder := _Folder(draft.hidden, "", path))
            # Whole Zarr chunks, so that no two tasks write one.
            sizes = tuple(map(round_up, array.chunksize, folder.chunks))
            sources.append(array.rechunk(sizes) if array.size and sizes else array)
        da.store(sources, folders, lock=False, scheduler=scheduler)
        for draft in drafts:
            with failing_to("write", draft.path):
                draft.publish()
