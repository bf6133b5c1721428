"""How much of this machine the process may use."""

import os
from collections.abc import Iterator
from math import ceil
from pathlib import Path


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
        return path.read_text()
    except OSError:
        return ""
