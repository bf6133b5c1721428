"""Finds the file behind a caller's memmap, so that workers can map it too and need no copy."""

import mmap
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np

from tilert.errors import InputError
from tilert.region import Array
from tilert.runtime.memory import MemoryBlock, new_name
from tilert.storage.faults import failing_to
from tilert.storage.mapping import Mapping
from tilert.storage.stamps import Stamp


@dataclass(frozen=True)
class UserFile:
    """A file that holds one of the caller's arrays, in its bytes from `start` up to `nbytes`.

    Workers map its first `nbytes`, and know it by `name`. The caller has it open only while sending
    it to them.
    """

    path: Path
    inode: int
    start: int
    nbytes: int
    writable: bool
    name: str

    @contextmanager
    def shared(self) -> Iterator[int]:
        """Lends a descriptor to send to another process. Raises if the file has been replaced."""
        with ExitStack() as stack:
            with failing_to("write" if self.writable else "read", self.path):
                file = stack.enter_context(self.path.open("r+b" if self.writable else "rb"))
                if Stamp.of(file.fileno()).inode != self.inode:
                    raise InputError("it was replaced while it was in use")
            yield file.fileno()


Shared: TypeAlias = MemoryBlock | UserFile
"""Anything that workers can be asked to map."""


def file_behind(array: Array, *, writable: bool) -> UserFile | None:
    """The file of which a dense array is a shared mapping, or None if that cannot be proved."""
    base: object = array
    while isinstance(base, np.ndarray | memoryview):
        base = base.base if isinstance(base, np.ndarray) else base.obj
    if not isinstance(base, mmap.mmap):
        return None
    for path, inode, first in _places(base, array):
        with suppress(OSError, ValueError):  # The file may be gone.
            file = UserFile(path, inode, first, first + array.nbytes, writable, new_name())
            with file.shared():
                return file
    return None


def _places(mapping: mmap.mmap, array: Array) -> Iterator[tuple[Path, int, int]]:
    """Where an array may lie: the path of a file, its inode, and the array's offset in it.

    This package's own mappings know their file. Only Linux lists those that a program has made.
    """
    address = array.ctypes.data
    if isinstance(mapping, Mapping) and mapping.origin:
        yield *mapping.origin, address - np.frombuffer(mapping, np.uint8).ctypes.data
    with suppress(OSError, ValueError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, mode, offset, _, inode, *path = line.split(maxsplit=5)
            start, stop = (int(edge, 16) for edge in span.split(b"-"))
            if start <= address and address + array.nbytes <= stop and mode.endswith(b"s") and path:
                yield Path(os.fsdecode(path[0])), int(inode), int(offset, 16) + address - start
