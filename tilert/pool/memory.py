"""Memory that processes share. It has no name in any folder, so nothing can be left behind."""

import mmap
import os
import secrets
import sys
import tempfile
import weakref
from contextlib import suppress

import numpy as np

from tilert.errors import MemoryLimitError
from tilert.region import Array
from tilert.scheduler.plan import ALIGNMENT, show_bytes


class Block:
    """Bytes that stay mapped while this object, or any view of `data`, lives.

    Other processes attach by descriptor; on Windows, by name.
    """

    def __init__(self, nbytes: int, name: str | None = None, descriptor: int | None = None) -> None:
        """A new block, or the one that `name` and `descriptor` (which is taken over) belong to."""
        self.nbytes = max(nbytes, 1)
        self.name = name or f"tilert-{secrets.token_hex(8)}"
        self.descriptor = descriptor
        try:
            if sys.platform == "win32":
                mapping = mmap.mmap(-1, self.nbytes, tagname=self.name)
            else:
                self.descriptor = _anonymous_file() if descriptor is None else descriptor
                weakref.finalize(self, os.close, self.descriptor).atexit = False
                if descriptor is None:
                    os.ftruncate(self.descriptor, self.nbytes)
                mapping = mmap.mmap(self.descriptor, self.nbytes)
        except (OSError, OverflowError) as error:
            raise MemoryLimitError(f"cannot get {show_bytes(nbytes)} of memory: {error}") from error
        self.data: Array = np.frombuffer(mapping, np.uint8)


def private_bytes(nbytes: int) -> Array:
    """Aligned, and not initialised."""
    raw = np.empty(nbytes + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + nbytes]


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        with suppress(OSError):  # some sandboxes forbid it
            return os.memfd_create("tilert")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
