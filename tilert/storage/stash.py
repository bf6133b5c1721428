"""Keeps bytes that are seldom read out of memory, in a temporary file that has no name."""

import mmap
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np

from tilert.host import disk_backed_folder, fill_standard_descriptors
from tilert.region import Array
from tilert.storage.mapping import Mapping, map_file

MIN_STASH_BYTES = 16 << 20
"""Fewer bytes than this stay in memory, where they weigh less than the interpreter itself."""
COPY_BYTES = 256 << 10
"""The bytes that are copied to a stash at a time. They stay in the cache meanwhile."""


def suits_stash(nbytes: int) -> bool:
    return nbytes >= MIN_STASH_BYTES


def stash(source: BinaryIO, spans: dict[int, range]) -> Mapping | None:
    """A read-only mapping of a new file that has, at each offset, a span of `source`'s bytes.

    Returns None if they are too few bytes to matter, if no folder takes them, or if `source` lacks
    some. The file is written before it is mapped, so a full disk cannot kill the process later.
    """
    nbytes = max((offset + len(span) for offset, span in spans.items()), default=0)
    if not suits_stash(nbytes):
        return None
    with suppress(OSError, EOFError):
        folder = disk_backed_folder()
        if nbytes <= shutil.disk_usage(folder).free:
            fill_standard_descriptors()
            with tempfile.TemporaryFile(prefix="tilert-", dir=folder) as file:
                for offset, span in spans.items():
                    file.seek(offset)
                    file.writelines(_pieces(source, span))
                file.flush()
                return map_file(file.fileno(), nbytes, writable=False)
    return None


def borrowed(data: Array) -> Array:
    """A view of the bytes `data`, for one use.

    If they lie in a stash, its pages leave the process once this view, and all views of it, are
    dropped. Any other reader of the stash just fetches its pages again.
    """
    owner: Any = data
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if not isinstance(owner, Mapping):
        return data
    view = np.frombuffer(data.data, np.uint8)  # Views of a plain slice would not keep it alive.
    weakref.finalize(view, give_back, owner).atexit = False
    return view


def give_back(mapping: Mapping) -> None:
    """Takes a stash's pages out of the process's memory. Their contents stay in the file."""
    if sys.platform != "win32":
        with suppress(OSError):  # Locked pages cannot be given back.
            mapping.madvise(mmap.MADV_DONTNEED)


def _pieces(source: BinaryIO, span: range) -> Iterator[bytes]:
    source.seek(span.start)
    for start in span[::COPY_BYTES]:
        size = min(COPY_BYTES, span.stop - start)
        if len(piece := source.read(size)) < size:
            raise EOFError
        yield piece
