"""Memory mappings that hold no file descriptor.

Python's `mmap` keeps a duplicate of the descriptor for as long as the mapping lives, and macOS
allows a process only 256. The system needs none, so the file is mapped over anonymous memory.
"""

import ctypes
import mmap
import os
import sys
from functools import cache
from math import prod
from pathlib import Path
from typing import Any, Literal

import numpy as np

from tilert.dtypes import DType
from tilert.region import Array, Shape
from tilert.storage.stamps import Stamp

MAP_FIXED = 0x10
"""The flag that replaces whatever is mapped at an address. The module `mmap` does not name it."""
ANONYMOUS = -1
"""The descriptor that stands for zeroed memory."""


class Mapping(mmap.mmap):
    """A mapping that can remember the state of its file."""

    stamp: Stamp | None = None
    """The stamp of an input file when it was opened. A run fails if the file no longer has it."""


def map_file(descriptor: int, nbytes: int, *, writable: bool) -> Mapping:
    """Maps the first `nbytes` of a file, shared with other processes. The file may be closed."""
    access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
    if os.fstat(descriptor).st_size < nbytes:
        raise ValueError(f"the file has fewer than {nbytes:,} bytes")
    if sys.platform == "win32":  # handles are plentiful there
        return Mapping(descriptor, nbytes, access=access)
    try:
        mapping = Mapping(ANONYMOUS, nbytes, access=access)
    except OSError:  # the file is larger than all memory, so there cannot be many of its kind
        return Mapping(descriptor, nbytes, access=access)
    map_over(mapping, descriptor, writable=writable)
    return mapping


def map_over(
    mapping: mmap.mmap, descriptor: int, *, writable: bool, offset: int = 0, private: bool = False
) -> None:
    """Puts a file's pages in place of those of `mapping`, in one step. Views of it stay valid."""
    if sys.platform == "win32":
        raise NotImplementedError("Windows cannot map one file over another")
    address = np.frombuffer(mapping, np.uint8).ctypes.data
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    flags = MAP_FIXED | (mmap.MAP_PRIVATE if private else mmap.MAP_SHARED)
    flags |= mmap.MAP_ANON if descriptor == ANONYMOUS else 0
    if _libc_mmap()(address, len(mapping), protection, flags, descriptor, offset) != address:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))


def map_array(
    path: Path,
    dtype: DType,
    offset: int,
    shape: Shape,
    order: Literal["C", "F"] = "C",
    *,
    writable: bool = False,
) -> Array:
    """Like `numpy.memmap`, for the array that starts `offset` bytes into a file."""
    with path.open("r+b" if writable else "rb") as file:
        mapping = map_file(file.fileno(), offset + prod(shape) * dtype.itemsize, writable=writable)
    array: Any = np.ndarray.__new__(np.memmap, shape, dtype, mapping, offset, order=order)
    array._mmap, array.filename = mapping, path.resolve()
    array.offset, array.mode = offset, "r+" if writable else "r"
    return array  # type: ignore[no-any-return]


def memmap_of(array: Any) -> "np.memmap[Any, Any] | None":
    """The memmap that an array is a view of."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap) else None


@cache
def _libc_mmap() -> Any:
    function = ctypes.CDLL(None, use_errno=True).mmap
    function.restype = ctypes.c_void_p
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
    return function
