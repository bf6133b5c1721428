"""The memory of a process and all its descendants, on Linux.

It is the sum of each process's anonymous pages (Pss_Anon) and of the shared memory that they have
open, as allocated, each block once. A block that is mapped but no longer open counts by the pages
that are mapped. Files on disk, which the system can drop, do not count.
"""

import re
import threading
from collections.abc import Callable, Container
from contextlib import suppress
from pathlib import Path

import psutil

SAMPLE_SECONDS = 0.005
STAT_BLOCK_BYTES = 512
CAN_MEASURE = Path("/proc/self/smaps_rollup").exists()
JUST_ENDED = FileNotFoundError, PermissionError, ProcessLookupError
"""What reading a process's entries in /proc raises once it has ended."""


def tree_bytes(pid: int) -> int | None:
    if not CAN_MEASURE:
        return None
    private, shared, family = 0, {}, []
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        family = [root, *root.children(recursive=True)]
    folders = [Path("/proc", str(process.pid)) for process in family]
    for folder in folders:
        with suppress(*JUST_ENDED):
            kibibytes = re.findall(r"Pss_Anon:\s+(\d+)", (folder / "smaps_rollup").read_text())
            private += 1024 * sum(map(int, kibibytes))
            shared |= _shared_blocks(folder)
    closed = 0
    for folder in folders:
        with suppress(*JUST_ENDED):
            closed += _closed_block_bytes(folder, shared)
    return private + sum(shared.values()) + closed


def peak_bytes(
    pid: int, work: Callable[[], object], interval: float = SAMPLE_SECONDS
) -> int | None:
    """The most that the tree holds during `work`. Sampling takes CPU time: do not time it too."""
    samples, done = [tree_bytes(pid)], threading.Event()

    def sample() -> None:
        while not done.wait(interval):
            samples.append(tree_bytes(pid))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        work()
    finally:
        done.set()
        sampler.join()
    return max(filter(None, [*samples, tree_bytes(pid)]), default=None)


def _shared_blocks(folder: Path) -> dict[int, int]:
    """The bytes of each memfd, by inode."""
    blocks = {}
    for descriptor in (folder / "fd").iterdir():
        with suppress(FileNotFoundError):  # it has just been closed
            if str(descriptor.readlink()).startswith("/memfd:"):
                status = descriptor.stat()
                blocks[status.st_ino] = status.st_blocks * STAT_BLOCK_BYTES
    return blocks


def _closed_block_bytes(folder: Path, open_inodes: Container[int]) -> int:
    """A process's share of the shared memory that it maps, and that no process has open."""
    mapping = r" (\d+) +(?:/memfd:|/dev/zero )"
    if all(int(x) in open_inodes for x in re.findall(mapping, (folder / "maps").read_text())):
        return 0  # reading smaps would slow the sampling down
    shares = re.findall(rf"(?s){mapping}.*?\nPss: +(\d+)", (folder / "smaps").read_text())
    return 1024 * sum(int(kibibytes) for x, kibibytes in shares if int(x) not in open_inodes)
