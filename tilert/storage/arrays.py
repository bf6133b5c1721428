"""NumPy's .npy and .npz files. Nothing is ever unpickled."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from math import prod
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile, ZipInfo, is_zipfile

import numpy as np
from numpy.lib import format as npy

from tilert.dtypes import TEXT, DType, kind
from tilert.errors import InputError
from tilert.region import Array, Shape
from tilert.storage.faults import failing_to
from tilert.storage.format import Format, FormatWriter
from tilert.storage.mapping import map_array
from tilert.storage.metadata import Described
from tilert.storage.piecewise import Pieces, Sink, Source, boxes
from tilert.storage.space import claim

_WIDER = {"f": np.float32, "i": np.int8, "u": np.uint8}


def saved_type(dtype: DType) -> DType:
    """The type that a file holds. It cannot name the types of ml_dtypes, so those are widened."""
    return np.dtype(_WIDER[kind(dtype)]) if dtype.isbuiltin == 2 else dtype


def read_npy(path: Path) -> Array:
    """The array of a .npy file, memory-mapped and read-only."""
    with path.open("rb") as file:
        shape, is_fortran, dtype = _read_header(file, path.stat().st_size)
        return map_array(path, dtype, file.tell(), shape, "F" if is_fortran else "C")


class Member(Source):
    """An array of a .npz archive."""

    path: Path

    def __init__(self, path: Path, archive: ZipFile, entry: ZipInfo) -> None:
        self.path, self._entry = path, entry
        with archive.open(entry) as file:
            shape, self._is_fortran, self._cell = _read_header(file, entry.file_size)
            self._start = file.tell()
        super().__init__(shape, self._cell)

    def pieces(self) -> Pieces:
        order = slice(None, None, -1 if self._is_fortran else 1)
        with failing_to("read", self.path), ZipFile(self.path) as archive:
            with archive.open(self._entry) as file:
                file.read(self._start)
                for box in boxes(self._stored_shape[order], self._cell.itemsize):
                    shape = [cut.stop - cut.start for cut in box]
                    data = file.read(prod(shape) * self._cell.itemsize)
                    piece: Array = np.ndarray(shape, self._cell, data)
                    yield box[order], piece.T if self._is_fortran else piece


def read_members(path: Path, names: Sequence[str | None]) -> list[Member]:
    """For each name, the array that is called so, or the only one."""
    entries = members(path)
    found = [entries[x if x and x in entries else chosen(list(entries), x)] for x in names]
    with ZipFile(path) as archive:
        return [Member(path, archive, entry) for entry in found]


def members(path: Path) -> dict[str, ZipInfo]:
    if not is_zipfile(path):
        raise InputError("it is not a .npz archive, or is cut off")
    with ZipFile(path) as archive:
        return {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}


def check_members(path: Path, names: Sequence[str]) -> None:
    held = list(members(path))
    for name in names:
        check_held(held, name)


def chosen(names: list[str], name: str | None) -> str:
    """Of the arrays in one file: that called `name`, or the only one."""
    return names[0] if len(names) == 1 else check_held(names, name)


def check_held(names: list[str], name: str | None) -> str:
    if name is None or name not in names:
        held = ", ".join(f'"{other}"' for other in names) or "nothing"
        raise InputError(f'it has no array called "{name}"; it holds {held}')
    return name


class NpyWriter(FormatWriter):
    def is_mapped(self, dtype: DType) -> bool:
        return saved_type(dtype) == dtype != TEXT

    def slot(self, name: str, shape: Shape, dtype: DType) -> Array | Sink:
        """A mapping of the file, or a Sink for strings.

        The disk space is claimed now, since a write through a mapping to a full disk is fatal.
        """
        if dtype == TEXT:
            return _NpySink(self.path, lambda: self.hidden.open("xb"))
        dtype = saved_type(dtype)
        with self.hidden.open("xb") as file:
            _write_header(file, shape, dtype)
            start = file.tell()
        claim(self.hidden, start + prod(shape) * dtype.itemsize)
        return map_array(self.hidden, dtype, start, shape, writable=True)


class NpzWriter(FormatWriter):
    """The archive stays open, since opening it reads the entries of all its members."""

    _archive: ZipFile | None = None

    def slot(self, name: str, shape: Shape, dtype: DType) -> Sink:
        """Unlike `np.savez`, it takes any name."""
        self._archive = self._archive or ZipFile(self.hidden, "x")
        return _NpySink(
            self.path, partial(self._archive.open, f"{name}.npy", "w", force_zip64=True)
        )

    def finish(self) -> None:
        if self._archive:
            self._archive.close()
        super().finish()

    def discard(self) -> None:
        if self._archive:
            with suppress(OSError, ValueError):  # The disk is full, or a member is half written.
                self._archive.close()
        super().discard()


class _NpySink(Sink):
    """Writes a .npy file, or a member of an archive, from start to end."""

    def __init__(self, path: Path, opener: Callable[[], AbstractContextManager[IO[bytes]]]) -> None:
        self._path, self._opener = path, opener

    def write_from(self, source: Array) -> None:
        with failing_to("write", self._path), self._opener() as file:
            if source.dtype == TEXT:
                source = np.array(source.tolist() if source.size else source.astype(str))
            dtype = saved_type(source.dtype)
            _write_header(file, source.shape, dtype)
            for _, piece in self._pieces(source, dtype):
                file.write(piece.tobytes())


def _write_header(file: IO[bytes], shape: Shape, dtype: DType) -> None:
    sizes = tuple(map(int, shape))
    header = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": sizes}
    npy.write_array_header_1_0(file, header)


def _read_header(file: Any, size: int) -> tuple[Shape, bool, DType]:
    """The shape, whether the order is Fortran's, and the type."""
    if file.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
        raise InputError("it is not a NumPy array; save it with numpy.save")
    file.seek(0)
    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    if dtype.hasobject:
        raise InputError("it holds pickled objects, which tilert never loads; save a plain array")
    check_type(dtype)
    needed, present = prod(shape) * dtype.itemsize, size - file.tell()
    if needed > present:
        raise InputError(f"it is cut off: shape {shape} needs {needed:,} bytes, not {present:,}")
    return shape, is_fortran, dtype


def check_type(dtype: DType) -> None:
    if kind(dtype) == "?":
        raise InputError(f"it holds {dtype}, not real numbers or strings")


NPY = Format((".npy",), lambda path, _: Described(read_npy(path)), NpyWriter)
NPZ = Format((".npz",), lambda path, name: Described(read_members(path, [name])[0]), NpzWriter)
