"""Disk space for a file that is written in place."""

import errno
import os
import shutil
from pathlib import Path

from tilert.errors import InputError


def claim(path: Path, nbytes: int) -> None:
    """Extends a file to `nbytes` and reserves its blocks, so that a full disk shows at once."""
    with path.open("r+b") as file:
        try:
            if nbytes > shutil.disk_usage(path).free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            file.truncate(nbytes)
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, nbytes)
        except OSError as error:
            raise InputError(f"{error.strerror}; it takes {nbytes:,} bytes") from error
