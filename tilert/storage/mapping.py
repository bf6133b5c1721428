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
FILE_SHARE_ALL = 7
"""Windows' flags that let others read, write and delete an open file."""


class Mapping(mmap.mmap):
    """A mapping that can remember its file, and the state of that."""

    stamp: Stamp | None = None
    """The stamp of an input file when it was opened. A run fails if the file no longer has it."""
    origin: tuple[Path, int] | None = None
    """The path and the inode of an array's file, by which workers can map it too."""


def map_file(descriptor: int, nbytes: int, *, writable: bool) -> Mapping:
    """Maps the first `nbytes` of a file, shared with other processes. The file may be closed."""
    access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
    if os.fstat(descriptor).st_size < nbytes:
        raise ValueError(f"the file has fewer than {nbytes:,} bytes")
    if sys.platform == "win32":  # Handles are plentiful there.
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
    if offset < 0:  # NumPy would take it, and read the memory before the mapping.
        raise ValueError(f"its cells start at the negative offset {offset}")
    with open(path, "r+b" if writable else "rb", opener=open_movable) as file:
        mapping = map_file(file.fileno(), offset + prod(shape) * dtype.itemsize, writable=writable)
        mapping.origin = path.resolve(), Stamp.of(file.fileno()).inode
    array: Any = np.ndarray.__new__(np.memmap, shape, dtype, mapping, offset, order=order)
    array._mmap, array.filename = mapping, mapping.origin[0]
    array.offset, array.mode = offset, "r+" if writable else "r"
    return array  # type: ignore[no-any-return]


def memmap_of(array: Any) -> "np.memmap[Any, Any] | None":
    """The memmap that an array is a view of."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap) else None


def open_movable(path: str, flags: int) -> int:
    """Opens a file so that it can still be renamed or deleted, which Windows allows only if asked.

    There a mapping keeps its file open, and an output is still mapped when it gets its name.
    """
    descriptor = os.open(path, flags)
    if sys.platform == "win32":
        import msvcrt
        from _winapi import GENERIC_READ, GENERIC_WRITE

        reopen = ctypes.WinDLL("kernel32", use_last_error=True).ReOpenFile
        reopen.argtypes = ctypes.c_void_p, *[ctypes.c_uint32] * 3
        reopen.restype = ctypes.c_ssize_t
        access = GENERIC_READ | (GENERIC_WRITE if flags & os.O_RDWR else 0)
        handle = reopen(msvcrt.get_osfhandle(descriptor), access, FILE_SHARE_ALL, 0)
        os.close(descriptor)
        if handle == -1:
            raise ctypes.WinError(ctypes.get_last_error())
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
    return descriptor


@cache
def _libc_mmap() -> Any:
    function = ctypes.CDLL(None, use_errno=True).mmap
    function.restype = ctypes.c_void_p
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
    return function
