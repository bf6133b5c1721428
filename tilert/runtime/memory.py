"""Blocks of memory that processes share, and aligned memory that they do not.

A shared block is a file with no name in any folder, so nothing can be left behind.
"""

import mmap
import os
import secrets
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
from tilert.storage.space import reserve

KEPT_DESCRIPTORS = 32
"""The most sealed blocks that keep a descriptor open. macOS allows a process 256 in all."""
PRIVATE_COPY_BYTES = 2 << 20
"""The bytes that `MemoryBlock.take` copies at a time. This is whole pages on every system."""
MADV_POPULATE_WRITE = 23
"""Linux's number for this advice, which the mmap module does not name."""

_sealed: WeakSet["MemoryBlock"] = WeakSet()
"""The blocks on which `seal` was called, and that still have their descriptor."""


class MemoryBlock:
    """Shared bytes that stay mapped while this object, or any view of its `data`, lives.

    Another process maps the same bytes through a descriptor, or on Windows through `name`.
    """

    def __init__(
        self, nbytes: int, descriptor: int | None, name: str | None = None, writable: bool = True
    ) -> None:
        """Maps the first `nbytes` of a file. The block now owns the descriptor, and closes it."""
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
        """A new block in RAM, or in a temporary file where the system has no `memfd_create`."""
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
        """A new block in a temporary file in `folder`, whose disk space is reserved now."""
        try:
            fill_standard_descriptors()
            with tempfile.TemporaryFile(prefix="tilert-", dir=folder) as file:
                reserve(file, nbytes, folder)
                return cls(nbytes, os.dup(file.fileno()))
        except OSError as error:
            raise MemoryLimitError(
                f"the run needs {show_bytes(nbytes)} of disk in {folder}: {error.strerror}. "
                "Choose another spill_dir, or raise memory_limit."
            ) from error

    @contextmanager
    def shared(self) -> Iterator[int | None]:
        """Lends a descriptor to send to another process, or None on Windows.

        If the block has closed its own, its bytes first move to a new file at the same address.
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
        """Promises that the contents will not change, which allows the descriptor to be closed.

        A process has a block for every plan with constants of its own, and could run out of
        descriptors. Only the newest block and the largest ones keep theirs, since the largest would
        cost the most to move.
        """
        with DESCRIPTORS:
            if len(others := list(_sealed)) >= KEPT_DESCRIPTORS:
                smallest = min(others, key=attrgetter("nbytes"))
                _sealed.remove(smallest)
                smallest.close_descriptor()
            _sealed.add(self)

    def close_descriptor(self) -> None:
        """Closes the descriptor. The bytes stay mapped."""
        self._close()
        self._keep(None)

    def take(self, start: int, spec: TensorSpec) -> Array:
        """Moves the tensor at byte `start`, a multiple of the page size, to private memory.

        A result must not stay in the block, which a forked child would share with its parent. Each
        piece is given back to the system as soon as it is copied, so the tensor is never held
        twice.
        """
        shared = self.data[start : start + spec.nbytes]
        if sys.platform == "win32":  # Windows has no fork, and no way to give a piece back.
            return typed(shared, spec)
        with memory_for("an output"):
            result = np.empty(*spec)
        private = result.reshape(-1).view(np.uint8)
        for first in range(0, spec.nbytes, PRIVATE_COPY_BYTES):
            piece = shared[first : first + PRIVATE_COPY_BYTES]
            private[first : first + piece.size] = piece
            self.discard(start + first, start + first + round_up(piece.size, mmap.PAGESIZE))
        return result

    def populate(self, start: int, stop: int) -> None:
        """Takes the pages of these bytes at once, in half the time of a fault for each."""
        if sys.platform == "linux" and (first := start - start % mmap.PAGESIZE) < stop:
            with suppress(OSError):  # Before Linux 5.14, they are taken as they are written.
                self._mapping.madvise(MADV_POPULATE_WRITE, first, stop - first)

    def discard(self, start: int, stop: int) -> None:
        """Gives the whole pages among these bytes back to the system, where it can take them."""
        start, stop = round_up(start, mmap.PAGESIZE), stop - stop % mmap.PAGESIZE
        if sys.platform == "linux" and start < stop:
            with suppress(OSError):  # Not every file system can free part of a file.
                self._mapping.madvise(mmap.MADV_REMOVE, start, stop - start)

    def _keep(self, descriptor: int | None) -> None:
        """Makes `descriptor` the block's own, to be closed when the block is collected."""
        self._descriptor = descriptor
        self._close: Callable[[], object] = lambda: None
        if descriptor is not None:
            self._close = finalizer = weakref.finalize(self, os.close, descriptor)
            finalizer.atexit = False

    def _move(self) -> int:
        """Copies the bytes to a new file, and maps that in place of the old one.

        Returns a descriptor of the new file, which the caller closes.
        """
        twin = MemoryBlock.in_memory(self.nbytes)
        assert twin._descriptor is not None
        twin.data[:] = self.data
        map_over(self._mapping, twin._descriptor, writable=self.writable)
        self._keep(os.dup(twin._descriptor))
        self.seal()
        return os.dup(twin._descriptor)


class Extent(NamedTuple):
    """A range of bytes in a block. It holds the block's name, so it means the same to a worker."""

    block: str
    start: int
    stop: int

    def within(self, blocks: Mapping[str, MemoryBlock]) -> Array:
        """The bytes themselves, given this process's blocks by name."""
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
    """Turns a MemoryError into a MemoryLimitError that says what the memory was for."""
    try:
        yield
    except MemoryError as error:
        raise MemoryLimitError(f"there is not enough memory for {purpose}: {error}") from None


def private_bytes(nbytes: int) -> Array:
    """Memory for this process alone. It starts on a cache line, and is not initialised."""
    try:
        raw = np.empty(nbytes + ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):
        raise MemoryLimitError(f"cannot get {show_bytes(nbytes)} of memory") from None
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + nbytes]


def new_name() -> str:
    """A unique name, by which messages to workers refer to a block or a mapped file."""
    return f"tilert-{secrets.token_hex(8)}"


def _memory_file() -> int | None:
    """The descriptor of a new, empty file in RAM, or None if the system cannot make one.

    Unlike a file in /dev/shm, it is not bounded by the size of any mount.
    """
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        fill_standard_descriptors()
        with suppress(OSError):  # Some sandboxes forbid the call.
            return os.memfd_create("tilert")
    return None
