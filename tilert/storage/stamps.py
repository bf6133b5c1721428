"""Tells whether a file has changed since it was opened, without holding it open."""

import os
from typing import NamedTuple, Self


class Stamp(NamedTuple):
    """What changes when a file is written to, cut off, or replaced by another."""

    inode: int
    size: int
    modified_ns: int

    @classmethod
    def of(cls, file: os.PathLike[str] | int) -> Self:
        """The stamp of a path or of an open descriptor. Raises OSError if the file is gone."""
        status = os.stat(file)  # noqa: PTH116
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)
