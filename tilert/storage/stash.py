"""Keeps bytes that are seldom read out of memory, in a temporary file that has no name."""

import mmap
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from tilert.host import disk_backed_folder, fill_standard_descriptors
from tilert.region import Array
from tilert.storage.mapping import Mapping, map_file

MIN_STASH_BYTES = 16 << 20
"""Fewer bytes than this stay in memory, where they weigh less than the interpreter itself."""


def stash(pieces: Iterable[tuple[int, bytes]], nbytes: int) -> Mapping | None:
    """A read-only mapping of a new file that has each piece at its offset. The offsets rise.

    `nbytes` is their expected total. A damaged model overstates it, so it does not size the file.
    Returns None if they are too few bytes to matter, or if no folder takes them. The file is
    written before it is mapped, so a full disk cannot kill the process later.
    """
    if nbytes < MIN_STASH_BYTES:
        return None
    with suppress(OSError):
        folder = disk_backed_folder()
        if nbytes <= shutil.disk_usage(folder).free:
            fill_standard_descriptors()
            with tempfile.TemporaryFile(prefix="tilert-", dir=folder) as file:
                for offset, piece in pieces:
                    file.seek(offset)
                    file.write(piece)
                file.flush()
                return map_file(file.fileno(), file.tell(), writable=False) if file.tell() else None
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
