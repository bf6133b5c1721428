"""Memory that processes share. It has no name in any folder, so nothing can be left behind."""

import errno
import mmap
import os
import secrets
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from tilert.errors import MemoryLimitError
from tilert.host import disk_backed_folder, fill_standard_descriptors
from tilert.region import Array
from tilert.scheduler.plan import ALIGNMENT, show_bytes


class Block:
    """Bytes that stay mapped while this object, or any view of `data`, lives.

    Other processes attach by descriptor; on Windows, by name.
    """

    def __init__(
        self, nbytes: int, descriptor: int | None, name: str | None = None, writable: bool = True
    ) -> None:
        """Maps the start of a file, and takes its descriptor over."""
        self.nbytes, self.descriptor, self.writable = nbytes, descriptor, writable
        self.name = name or f"tilert-{secrets.token_hex(8)}"
        if descriptor is not None:
            weakref.finalize(self, os.close, descriptor).atexit = False
        access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        file = -1 if descriptor is None else descriptor
        if sys.platform == "win32":
            mapping = mmap.mmap(file, nbytes, tagname=self.name, access=access)
        else:
            mapping = mmap.mmap(file, nbytes, access=access)
        self.data: Array = np.frombuffer(mapping, np.uint8)

    @classmethod
    def in_memory(cls, nbytes: int) -> "Block":
        nbytes = max(nbytes, 1)
        try:
            if sys.platform == "win32":
                return cls(nbytes, None)
            if (descriptor := _memory_file()) is None:
                return cls.on_disk(nbytes, disk_backed_folder())
            with os.fdopen(descriptor, "wb", buffering=0) as file:
                file.truncate(nbytes)
                return cls(nbytes, os.dup(descriptor))
        except (OSError, OverflowError) as error:
            raise MemoryLimitError(f"cannot get {show_bytes(nbytes)} of memory: {error}") from error

    @classmethod
    def on_disk(cls, nbytes: int, folder: Path) -> "Block":
        """Its space is claimed now: a mapped file that meets a full disk kills the process."""
        try:
            fill_standard_descriptors()
            if nbytes > shutil.disk_usage(folder).free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            with tempfile.TemporaryFile(prefix="tilert-", dir=folder) as file:
                file.truncate(nbytes)
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, nbytes)
                return cls(nbytes, os.dup(file.fileno()))
        except OSError as error:
            raise MemoryLimitError(
                f"the run needs {show_bytes(nbytes)} of disk in {folder}: {error.strerror}. "
                "Choose another spill_dir, or raise memory_limit."
            ) from error


@contextmanager
def memory_for(purpose: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise MemoryLimitError(f"there is not enough memory for {purpose}: {error}") from None


def private_bytes(nbytes: int) -> Array:
    """Aligned, and not initialised."""
    try:
        raw = np.empty(nbytes + ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):
        raise MemoryLimitError(f"cannot get {show_bytes(nbytes)} of memory") from None
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + nbytes]


def file_behind(array: Array, *, writable: bool) -> tuple[Block, int] | None:
    """The file that a dense array provably is a shared mapping of, and the array's offset there."""
    base: object = array
    while isinstance(base, np.ndarray | memoryview):
        base = base.base if isinstance(base, np.ndarray) else base.obj
    if not isinstance(base, mmap.mmap):
        return None
    address = array.ctypes.data
    with suppress(OSError, ValueError):  # only Linux tells, and the file may be gone
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, mode, offset, _, inode, *path = line.split(maxsplit=5)
            start, stop = (int(edge, 16) for edge in span.split(b"-"))
            if start <= address and address + array.nbytes <= stop and mode.endswith(b"s") and path:
                with Path(os.fsdecode(path[0])).open("r+b" if writable else "rb") as file:
                    if os.fstat(file.fileno()).st_ino == int(inode):
                        first = int(offset, 16) + address - start
                        descriptor = os.dup(file.fileno())
                        return Block(first + array.nbytes, descriptor, None, writable), first
    return None


def _memory_file() -> int | None:
    """Unlike a file in /dev/shm, it is bounded by no mount's size."""
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        fill_standard_descriptors()
        with suppress(OSError):  # some sandboxes forbid it
            return os.memfd_create("tilert")
    return None
