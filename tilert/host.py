"""How much of this machine the process may use."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from math import ceil
from pathlib import Path

FILE_CACHES = "inactive_file", "active_file"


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
    """The least of what the system has free and what any cgroup's limit leaves."""
    import psutil

    limits = [psutil.virtual_memory().available]
    for group in _cgroups(root, "memory"):
        for names in (
            ("memory.max", "memory.current"),
            ("memory.limit_in_bytes", "memory.usage_in_bytes"),
        ):
            if len(numbers := _numbers(group, *names)) == 2:
                stats = dict(line.split()[:2] for line in _text(group / "memory.stat").splitlines())
                # Version 1 counts the groups below this one only in its totals.
                caches = (stats.get(f"total_{x}") or stats.get(x, 0) for x in FILE_CACHES)
                reclaimable = sum(map(int, caches))
                limits.append(max(numbers[0] - numbers[1] + reclaimable, 0))
    return min(limits)


@cache
def cache_sizes() -> tuple[int, int]:
    """The bytes of a core's own largest cache, and of the shared one. Typical ones if unknown."""
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        if (size := _text(folder / "size").strip().removesuffix("K")).isdecimal():
            sizes[_text(folder / "level").strip()] = int(size) << 10
    return sizes.get("2") or 1 << 20, sizes.get("3") or 16 << 20


def disk_backed_folder() -> Path:
    """The temporary folder, or another if that one is itself held in memory."""
    mounts = [line.split()[1:3] for line in _text(Path("/proc/self/mounts")).splitlines()]
    types = {Path(folder): kind for folder, kind in mounts}
    candidates = [Path("/var/tmp")]
    with suppress(OSError):  # there may be no such folders
        candidates.insert(0, Path(tempfile.gettempdir()))
        candidates.append(Path.cwd())
    for folder in (candidate.resolve() for candidate in candidates):
        kind = next((types[above] for above in (folder, *folder.parents) if above in types), "")
        if kind not in ("tmpfs", "ramfs") and os.access(folder, os.W_OK):
            return folder
    return candidates[0]


def fill_standard_descriptors() -> None:
    """Opens the null device on any that is closed, lest a stray print land in the next file."""
    with suppress(OSError):
        while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(descriptor, True)
        os.close(descriptor)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, for versions 1 and 2."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, group = root / "sys/fs/cgroup" / controllers, Path(name.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """Those in some files. Empty if there is a word such as "max" or -1 among them."""
    words = [word for name in names for word in _text(folder / name).split()]
    return list(map(int, words)) if all(map(str.isdecimal, words)) else []


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
