"""Keeps machine code between processes. It is disposable: a failure means compiling again."""

import os
import tempfile
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

CHECKSUM_BYTES = 16


def read(name: str) -> bytes | None:
    """What was written under `name`, unless it is missing, damaged or somebody else's."""
    with suppress(OSError, RuntimeError), (_folder() / name).open("rb") as file:
        ours = not hasattr(os, "geteuid") or os.fstat(file.fileno()).st_uid in (0, os.geteuid())
        checksum, contents = file.read(CHECKSUM_BYTES), file.read()
        if ours and checksum == _checksum(name, contents):
            return contents
    return None


def write(name: str, contents: bytes) -> None:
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
    """Raises RuntimeError where there is no home folder."""
    if folder := os.environ.get("TILERT_CACHE"):
        return Path(folder)
    import platformdirs  # Workers import this module too, but never compile.

    # Older releases leave "~" in the path where there is no home folder; `expanduser` then raises.
    return platformdirs.user_cache_path("tilert", appauthor=False).expanduser()


def _checksum(name: str, contents: bytes) -> bytes:
    return blake2b(name.encode() + contents, digest_size=CHECKSUM_BYTES).digest()
