"""Memory that processes share. It has no name in any folder, so nothing can be left behind."""

import errno
import mmap
import os
import secrets
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple
from weakref import WeakSet

import numpy as np

from tilert.errors import MemoryLimitError
from tilert.host import disk_backed_folder, fill_standard_descriptors
from tilert.ops.base import TensorSpec
from tilert.region import Array, round_up
from tilert.runtime.locks import DESCRIPTORS
from tilert.scheduler.plan import ALIGNMENT, show_bytes
from tilert.storage.mapping import map_file, map_over

KEPT_DESCRIPTORS = 32
"""The most sealed blocks that keep their descriptor. macOS allows a process 256 in all."""
PRIVATE_COPY_BYTES = 2 << 20
"""The piece by which a result moves to private memory. It is whole pages on every system."""

_sealed: WeakSet["MemoryBlock"] = WeakSet()
"""The sealed blocks that still have their descriptor."""


class MemoryBlock:
    """Bytes that stay mapped while this object, or any view of `data`, lives.

    Other processes attach by descriptor; on Windows, by name.
    """

    def __init__(
        self, nbytes: int, descriptor: int | None, name: str | None = None, writable: bool = True
    ) -> None:
        """Maps the start of a file, and takes its descriptor over."""
        self.nbytes, self.writable = nbytes, writable
        self.name = name or new_name()
        self._keep(descriptor)
        if sys.platform == "win32":
            access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
            file = -1 if descriptor is None else descriptor
            self._mapping = mmap.mmap(file, nbytes, tagname=self.name, access=access)
        else:
            assert descriptor is not None
            self._mapping: mmap.mmap = map_file(descriptor, nbytes, writable=writable)
        self.data: Array = np.frombuffer(self._mapping, np.uint8)

    @classmethod
    def in_memory(cls, nbytes: int) -> "MemoryBlock":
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
    def on_disk(cls, nbytes: int, folder: Path) -> "MemoryBlock":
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
    def shared(self) -> Iterator[int | None]:
        """A descriptor to send to another process. None on Windows.

        A sealed block that has given up its own moves to a new file, at the same address.
        """
        if sys.platform == "win32":
            yield None
            return
        with DESCRIPTORS:
            descriptor = None if self._descriptor is None else os.dup(self._descriptor)
        descriptor = self._move() if descriptor is None else descriptor
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def seal(self) -> None:
        """Promises that the contents stay as they are, so the descriptor may be given up.

        A process has a block for every plan with constants of its own. Only the newest and the
        largest keep their descriptors, since those would cost the most to move.
        """
        with DESCRIPTORS:
            if len(others := list(_sealed)) >= KEPT_DESCRIPTORS:
                smallest = min(others, key=attrgetter("nbytes"))
                _sealed.remove(smallest)
                smallest.close_descriptor()
            _sealed.add(self)

    def close_descriptor(self) -> None:
        """The bytes stay mapped."""
        self._close()
        self._keep(None)

    def take(self, start: int, spec: TensorSpec) -> Array:
        """Moves the tensor at `start`, a multiple of the page size, to this process's own memory.

        A forked child would share the block itself with its parent. Each piece is given back to
        the system as soon as it is copied, so the tensor is never held twice.
        """
        shared = self.data[start : start + spec.nbytes]
        if sys.platform == "win32":  # it has no fork, and no way to give a piece back
            return typed(shared, spec)
        with memory_for("an output"):
            result = np.empty(*spec)
        private = result.reshape(-1).view(np.uint8)
        for first in range(0, spec.nbytes, PRIVATE_COPY_BYTES):
            piece = shared[first : first + PRIVATE_COPY_BYTES]
            private[first : first + piece.size] = piece
            if sys.platform == "linux":
                with suppress(OSError):  # not every file system can
                    self._mapping.madvise(mmap.MADV_REMOVE, start + first, piece.size)
        return result

    def _keep(self, descriptor: int | None) -> None:
        self._descriptor = descriptor
        self._close: Callable[[], object] = lambda: None
        if descriptor is not None:
            self._close = finalizer = weakref.finalize(self, os.close, descriptor)
            finalizer.atexit = False

    def _move(self) -> int:
        """Returns a descriptor of the new file, which the caller closes."""
        twin = MemoryBlock.in_memory(self.nbytes)
        assert twin._descriptor is not None
        twin.data[:] = self.data
        map_over(self._mapping, twin._descriptor, writable=self.writable)
        self._keep(os.dup(twin._descriptor))
        self.seal()
        return os.dup(twin._descriptor)


class Extent(NamedTuple):
    """Some bytes of a MemoryBlock."""

    block: str
    start: int
    stop: int

    def within(self, blocks: Mapping[str, MemoryBlock]) -> Array:
        return blocks[self.block].data[self.start : self.stop]


def allocate(sizes: Sequence[int], alignment: int = ALIGNMENT) -> tuple[MemoryBlock, list[Extent]]:
    """A new block with an aligned extent of each size in bytes. There must be at least one size."""
    starts = list(accumulate((round_up(size, alignment) for size in sizes[:-1]), initial=0))
    block = MemoryBlock.in_memory(starts[-1] + sizes[-1])
    return block, [Extent(block.name, x, x + size) for x, size in zip(starts, sizes, strict=True)]


def typed(data: Array, spec: TensorSpec) -> Array:
    """A view of bytes as a dense tensor."""
    return data.view(spec.dtype).reshape(spec.shape)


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


def new_name() -> str:
    """What messages to workers call a piece of shared memory."""
    return f"tilert-{secrets.token_hex(8)}"


def _memory_file() -> int | None:
    """Unlike a file in /dev/shm, it is bounded by no mount's size."""
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        fill_standard_descriptors()
        with suppress(OSError):  # some sandboxes forbid it
            return os.memfd_create("tilert")
    return None
