"""Disk space for a file that is written in place."""

import errno
import os
import shutil
from pathlib import Path
from typing import IO

from tilert.errors import InputError


def reserve(file: IO[bytes], nbytes: int, place: Path) -> None:
    """Extends a file to `nbytes` and reserves its blocks, or raises OSError.

    A full disk then shows at once. A later write to a mapping of the file would die of it.
    `place` is any path on the file's disk.
    """
    if nbytes > shutil.disk_usage(place).free:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    file.truncate(nbytes)
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, nbytes)


def claim(path: Path, nbytes: int) -> None:
    """As `reserve`, for the file of a result. The error says how large that is."""
    with path.open("r+b") as file:
        try:
            reserve(file, nbytes, path)
        except OSError as error:
            raise InputError(f"{error.strerror}; it takes {nbytes:,} bytes") from error
