"""Keeps compiled kernels on disk, so that the next process need not compile them.

The cache is disposable: when a read or a write fails, the kernel is simply compiled again.
"""

import os
import tempfile
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

CHECKSUM_BYTES = 16
"""The length of the checksum that starts each file, and reveals a damaged or renamed one."""


def read(name: str) -> bytes | None:
    """What was written under `name`, or None if that file is missing or damaged.

    The contents will be executed, so a file that belongs to neither this user nor root is ignored
    too.
    """
    with suppress(OSError, RuntimeError), (_folder() / name).open("rb") as file:
        ours = not hasattr(os, "geteuid") or os.fstat(file.fileno()).st_uid in (0, os.geteuid())
        checksum, contents = file.read(CHECKSUM_BYTES), file.read()
        if ours and checksum == _checksum(name, contents):
            return contents
    return None


def write(name: str, contents: bytes) -> None:
    """Stores `contents` if possible. The file appears in one rename, so no reader sees half."""
    with suppress(OSError, RuntimeError):
        folder = _folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_checksum(name, contents) + contents)
            Path(temporary).replace(folder / name)
        finally:
            Path(temporary).unlink(missing_ok=True)


def _folder() -> Path:
    """The folder that TILERT_CACHE names, or else `tilert` in the user's cache folder.

    Raises RuntimeError where there is no home folder.
    """
    if folder := os.environ.get("TILERT_CACHE"):
        return Path(folder)
    import platformdirs  # Workers import this module too, but never compile.

    # Older releases leave "~" in the path where there is no home folder; `expanduser` then raises.
    return platformdirs.user_cache_path("tilert", appauthor=False).expanduser()


def _checksum(name: str, contents: bytes) -> bytes:
    return blake2b(name.encode() + contents, digest_size=CHECKSUM_BYTES).digest()
