"""Finds the cores, memory and disk that this process may use, within any container's limits.

A `root` argument is the folder that holds /proc and /sys, so that a test can supply its own.
"""

import ctypes
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from math import ceil
from pathlib import Path
from typing import NamedTuple

FILE_CACHES = "inactive_file", "active_file"
"""The entries of memory.stat that count cached files, which the system drops when it needs room."""
MEMORY_LIMITS = "memory.max", "memory.high", "memory.limit_in_bytes"
"""The files of a cgroup that hold a limit on its memory, in bytes.

Beyond memory.high a process is not killed, but it is throttled almost to a halt.
"""


class _Mount(NamedTuple):
    """One mounted file system."""

    folder: Path
    kind: str
    """The type of file system, such as "tmpfs" or "cgroup2"."""
    options: list[str]
    subtree: Path = Path("/")
    """The part of the file system that appears at `folder`."""


def usable_cores(root: Path = Path("/")) -> int:
    """The least of the cores in the affinity mask and any cgroup's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for group in _cgroups(root, "cpu"):
        quota = _numbers(group, "cpu.max") or _numbers(
            group, "cpu.cfs_quota_us", "cpu.cfs_period_us"
        )
        if len(quota) == 2 and min(quota) > 0:
            limits.append(ceil(quota[0] / quota[1]))
    return min(limits)


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that the system has free, or fewer if a cgroup's limit leaves fewer."""
    import psutil

    free = [psutil.virtual_memory().available]
    for group in _cgroups(root, "memory"):
        entries = _records(group / "memory.stat", r"(\w+) (\d+)$")
        stats = {name: int(count) for name, count in entries}
        limits = [limit for name in MEMORY_LIMITS for limit in _numbers(group, name)]
        if "hierarchical_memory_limit" in stats:
            # This limit covers the ancestors of the cgroup, which a container cannot see.
            limits.append(stats["hierarchical_memory_limit"])
        usage = sum(_numbers(group, "memory.current", "memory.usage_in_bytes"))
        # Version 1 counts the groups below this one only in its totals.
        cached = sum(stats.get(f"total_{name}", stats.get(name, 0)) for name in FILE_CACHES)
        free += [max(limit - max(usage - cached, 0), 0) for limit in limits]
    return min(free)


@cache
def cache_sizes() -> tuple[int, int]:
    """The bytes of the CPU's second-level and third-level caches; 1 and 16 MiB if unknown."""
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        if (size := _text(folder / "size").strip().removesuffix("K")).isdecimal():
            sizes[_text(folder / "level").strip()] = int(size) << 10
    return sizes.get("2") or 1 << 20, sizes.get("3") or 16 << 20


def disk_backed_folder() -> Path:
    """The temporary folder, or another if that one is itself held in memory."""
    types = {mount.folder: mount.kind for mount in _mounts(Path("/"))}
    candidates = [Path("/var/tmp")]
    # There may be no temporary folder, and the current one may have been deleted.
    with suppress(OSError):
        candidates.insert(0, Path(tempfile.gettempdir()))
        candidates.append(Path.cwd())
    for folder in (candidate.resolve() for candidate in candidates):
        kind = next((types[above] for above in (folder, *folder.parents) if above in types), "")
        if kind not in ("tmpfs", "ramfs") and os.access(folder, os.W_OK):
            return folder
    return candidates[0]


def release_free_memory() -> None:
    """Returns freed memory to the system. glibc would keep most of a large model's file."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def fill_standard_descriptors() -> None:
    """Opens the null device on each of stdin, stdout and stderr that is closed.

    The next file to be opened would otherwise get that descriptor, and a stray print would land in
    it.
    """
    with suppress(OSError):
        while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(descriptor, True)
        os.close(descriptor)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, for versions 1 and 2.

    A container may have only a subtree mounted. With /docker/1 mounted at /sys/fs/cgroup, the
    group /docker/1/job has the folders /sys/fs/cgroup/job and /sys/fs/cgroup.
    """
    mounts = [x for x in _mounts(root) if x.kind.startswith("cgroup")] or _usual_mounts(root)
    for controllers, name in _records(root / "proc/self/cgroup", r"\d+:([^:]*):(.*)$"):
        if not controllers:
            # Version 2 has one hierarchy for all controllers, and so names none.
            matching = [x for x in mounts if x.kind == "cgroup2"]
        elif controller in controllers.split(","):
            matching = [x for x in mounts if controller in x.options]
        else:
            continue
        for mount in matching:
            group = Path(name)
            is_visible = group.is_relative_to(mount.subtree) and ".." not in group.parts
            below = group.relative_to(mount.subtree) if is_visible else Path()
            yield from (mount.folder / folder for folder in (below, *below.parents))


def _mounts(root: Path) -> Iterator[_Mount]:
    """The mounted file systems, in the order of mounting. There are none outside Linux."""
    # The fields are: two numbers, device, subtree, folder, flags ..., "-", type, source, options.
    fields = r"\d+ \d+ \S+ (\S+) (\S+) .*? - (\S+) \S* (\S+)"
    for subtree, folder, kind, options in _records(root / "proc/self/mountinfo", fields):
        place = root / _unescaped(folder).lstrip("/")
        yield _Mount(place, kind, options.split(","), Path(_unescaped(subtree)))


def _usual_mounts(root: Path) -> list[_Mount]:
    """The conventional mounts of cgroups, for a system whose table of mounts lists none.

    Version 1 names each folder after its controllers.
    """
    top = root / "sys/fs/cgroup"
    mounts = [_Mount(top, "cgroup2", [])]
    with suppress(OSError):
        mounts += [_Mount(folder, "cgroup", folder.name.split(",")) for folder in top.iterdir()]
    return mounts


def _unescaped(path: str) -> str:
    """Decodes a path from the table of mounts, which writes a space as an octal escape."""
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)


def _numbers(folder: Path, *names: str) -> list[int]:
    """The numbers in some files. Empty if there is a word such as "max" or -1 among them."""
    words = [word for name in names for word in _text(folder / name).split()]
    return list(map(int, words)) if all(map(str.isdecimal, words)) else []


def _records(path: Path, pattern: str) -> list[tuple[str, ...]]:
    """The groups of `pattern`, for each line of a file that starts with a match."""
    return re.findall(f"(?m)^{pattern}", _text(path))


def _text(path: Path) -> str:
    """The contents of a file, or an empty string if it cannot be read."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
