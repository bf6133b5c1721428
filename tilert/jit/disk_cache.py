"""Keeps compiled kernels on disk, so that the next process need not compile them.

The cache is disposable: when a read or a write fails, the kernel is simply compiled again. An entry
is one file, whose time of modification tells when it was last used.

No process lists the folder unless it may have grown too large. Each writer appends a byte to the
tally file for every block that it adds, and the one that takes the tally past SPARE_BYTES empties
it and prunes the entries to that much below the limit.
"""

import os
import re
import time
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

LIMIT_BYTES = 256 << 20
"""The most that the entries may take on disk. It is room for about 30,000 kernels."""
SPARE_BYTES = LIMIT_BYTES // 8
"""The room that pruning leaves for new entries, and so what is written until the next time."""
BLOCK_BYTES = 4096
"""The unit in which a file takes space on most disks."""
TOUCH_SECONDS = 3600
"""Reading an entry renews its time of modification only if that is this old."""
TALLY = "tilert-blocks-written"
"""The file whose length counts the blocks that were written since the last pruning."""
MARK = b"tilert cache entry\n"
"""What each entry starts with, which tells it from whatever else the folder holds."""
CHECKSUM_BYTES = 16
"""The length of the checksum after the mark, which reveals a damaged or renamed file."""
UNMARKED_NAME = re.compile(r"\w+_[0-9a-f]{32}")
"""The names of the entries that earlier releases wrote, which start with their checksum."""

_BINARY = getattr(os, "O_BINARY", 0)


def holds(name: str) -> bool:
    """Whether a file lies under `name`. It may yet prove to be damaged."""
    with suppress(OSError, RuntimeError):
        return (_folder() / name).exists()
    return False


def read(name: str) -> bytes | None:
    """What was written under `name`, or None if that file is missing or damaged.

    The contents will be executed, so a file that belongs to neither this user nor root is ignored
    too.
    """
    with suppress(OSError, RuntimeError), (path := _folder() / name).open("rb") as file:
        status = os.fstat(file.fileno())
        ours = not hasattr(os, "geteuid") or status.st_uid in (0, os.geteuid())
        header, contents = file.read(len(MARK) + CHECKSUM_BYTES), file.read()
        if ours and header == MARK + _checksum(name, contents):
            if time.time() - status.st_mtime > TOUCH_SECONDS:
                with suppress(OSError):  # A read-only cache serves all the same.
                    os.utime(path)
            return contents
    return None


def write(name: str, contents: bytes) -> None:
    """Stores `contents` if possible. The file appears in one rename, so no reader sees half.

    Other users may read it as far as the umask allows, since an image is often built by one user
    and run by another.
    """
    header = MARK + _checksum(name, contents)
    if (blocks := _blocks(len(header) + len(contents))) * BLOCK_BYTES > LIMIT_BYTES - SPARE_BYTES:
        return
    with suppress(OSError, RuntimeError):
        folder = _folder()
        folder.mkdir(0o755 if _named_folder() else 0o700, parents=True, exist_ok=True)
        temporary = folder / f"{name}.{os.urandom(8).hex()}"
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY
            with os.fdopen(os.open(temporary, flags, 0o644), "wb") as file:
                file.writelines([header, contents])
            temporary.replace(folder / name)
        except BaseException:
            temporary.unlink(missing_ok=True)
            raise
        if _is_time_to_prune(folder, blocks):
            _prune(folder)


def _is_time_to_prune(folder: Path, blocks: int) -> bool:
    """Adds `blocks` to the tally, and starts it afresh if it is full.

    A folder that has no tally may be of any size, and so is pruned at once.
    """
    flags = os.O_WRONLY | os.O_APPEND | getattr(os, "O_NOFOLLOW", 0) | _BINARY
    with suppress(OSError), os.fdopen(os.open(folder / TALLY, flags), "ab", 0) as tally:
        tally.write(b"." * blocks)
        if tally.tell() * BLOCK_BYTES <= SPARE_BYTES:
            return False
    with suppress(OSError):
        (folder / TALLY).unlink(missing_ok=True)
        os.close(os.open(folder / TALLY, flags | os.O_CREAT, 0o644))
    return True


def _prune(folder: Path) -> None:
    """Deletes the entries that were used longest ago, until SPARE_BYTES of the limit are free.

    Other processes may read, write and prune meanwhile. At worst one of them compiles again.
    """
    files = []
    with os.scandir(folder) as listing:
        for item in listing:
            with suppress(OSError):
                if item.is_file(follow_symlinks=False):
                    status = item.stat(follow_symlinks=False)
                    files.append((status.st_mtime, item.name, _blocks(status.st_size)))
    room = (LIMIT_BYTES - SPARE_BYTES) // BLOCK_BYTES
    if sum(blocks for *_, blocks in files) <= room:
        return
    for _, name, blocks in sorted(files, reverse=True):
        with suppress(OSError):
            if _is_entry(folder / name) and (room := room - blocks) < 0:
                (folder / name).unlink()


def _is_entry(path: Path) -> bool:
    """Whether some release wrote this file, though it may have been killed before the rename."""
    with path.open("rb") as file:
        if file.read(len(MARK)) == MARK:
            return True
        if not UNMARKED_NAME.fullmatch(path.name):
            return False
        file.seek(0)
        # No kernel is as large as this, while another program's file could exhaust the memory.
        return file.read(CHECKSUM_BYTES) == _checksum(path.name, file.read(16 << 20))


def _blocks(nbytes: int) -> int:
    return -(-nbytes // BLOCK_BYTES)


def _named_folder() -> str:
    return os.environ.get("TILERT_CACHE", "")


def _folder() -> Path:
    """The folder that TILERT_CACHE names, or else `tilert` in the user's cache folder.

    Raises RuntimeError where there is no home folder.
    """
    if folder := _named_folder():
        return Path(folder)
    import platformdirs  # Workers import this module too, but never compile.

    # Older releases leave "~" in the path where there is no home folder; `expanduser` then raises.
    return platformdirs.user_cache_path("tilert", appauthor=False).expanduser()


def _checksum(name: str, contents: bytes) -> bytes:
    digest = blake2b(name.encode(), digest_size=CHECKSUM_BYTES)
    digest.update(contents)
    return digest.digest()
