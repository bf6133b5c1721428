"""NumPy's .npy and .npz files. Nothing is ever unpickled."""

from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile, is_zipfile

import numpy as np
from numpy.lib import format as npy

from tilert.dtypes import TEXT, kind
from tilert.errors import InputError
from tilert.region import Array

_WIDER = {"f": np.float32, "i": np.int8, "u": np.uint8}
"""What the types of ml_dtypes are saved as, by kind: a .npy file cannot name them."""


def read_npy(path: Path) -> Array:
    """Memory-mapped and read-only."""
    with path.open("rb") as file:
        _check_header(file, path.stat().st_size)
    return np.lib.format.open_memmap(path, mode="r")


def read_npz(path: Path, name: str | None) -> Array:
    """The array called `name`, or the only one."""
    if not is_zipfile(path):
        raise InputError("it is not a .npz archive, or is cut off")
    with ZipFile(path) as archive:
        members = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
        entry = next(iter(members.values())) if len(members) == 1 else members.get(name or "")
        if entry is None:
            held = ", ".join(f'"{member}"' for member in members) or "nothing"
            raise InputError(f'it has no array called "{name}"; it holds {held}')
        with archive.open(entry) as file:
            _check_header(file, entry.file_size)
            file.seek(0)
            return npy.read_array(file, allow_pickle=False)


def write_npy(file: IO[bytes], array: Array) -> None:
    if array.dtype == TEXT:
        array = np.array(array.tolist() if array.size else array.astype(str))
    elif array.dtype.isbuiltin == 2:
        array = array.astype(_WIDER[kind(array.dtype)])
    npy.write_array(file, array, allow_pickle=False)


def write_npz(file: IO[bytes], arrays: Mapping[str, Array]) -> None:
    """Unlike `np.savez`, it takes any name."""
    with ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write_npy(member, array)


def _check_header(file: Any, size: int) -> None:
    if file.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
        raise InputError("it is not a NumPy array; save it with numpy.save")
    file.seek(0)
    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise InputError("it holds pickled objects, which tilert never loads; save a plain array")
    if kind(dtype) == "?":
        raise InputError(f"it holds {dtype}, not real numbers or strings")
    needed, present = prod(shape) * dtype.itemsize, size - file.tell()
    if needed > present:
        raise InputError(f"it is cut off: shape {shape} needs {needed:,} bytes, not {present:,}")
