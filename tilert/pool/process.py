"""The caller's handle on one worker process."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from tilert.errors import WorkerError
from tilert.host import fill_standard_descriptors
from tilert.pool import channel
from tilert.pool.interpreter import find_interpreter

ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)
"""Otherwise BLAS takes every core in every worker."""
KEEP_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(32 << 20)}
"""Otherwise glibc maps fresh pages for the temporaries of each NumPy tile."""
DYING_SECONDS = 0.5
"""How long a worker whose socket has closed may take to end."""


class Death(NamedTuple):
    cause: str
    started: float
    """By `time.monotonic`."""


class Worker:
    """Started with `-m`: `fork` hangs with BLAS threads, and `spawn` reruns the user's script."""

    def __init__(self) -> None:
        self.programs: set[int] = set()
        self.loading: set[int] = set()
        self.blocks: set[str] = set()
        self.binding: channel.Bind | None = None
        """These four are what it has been sent."""
        self._started = monotonic()
        try:
            fill_standard_descriptors()
            ours, theirs = socket.socketpair()
            with theirs, ExitStack() as undo:
                self.channel = channel.Channel(undo.enter_context(ours))
                self.process = _start(theirs)
                undo.pop_all()
        except OSError as error:
            raise WorkerError(f"cannot start a worker ({error}); workers=0 needs none") from error

    def stop(self) -> None:
        """A worker holds nothing that needs an orderly exit."""
        self.process.kill()
        self.process.wait()
        self.disown()

    def disown(self) -> None:
        """Closes this process's ends of its pipes."""
        self.channel.socket.close()
        if self.process.stdin:
            with suppress(OSError):
                self.process.stdin.close()

    def death(self) -> Death:
        """How it ended, once its socket has closed."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(DYING_SECONDS)
        return Death(describe_exit(self.process.returncode), self._started)


def describe_exit(code: int | None) -> str:
    if code is None:
        return "closed its connection"
    if code >= 0:  # Windows reports a crash as a status such as 0xc0000005
        return f"exited with code {code if code < 256 else hex(code)}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hint = " (the system does that when memory runs out: try a lower memory_limit)"
    return f"was killed by {name}{hint * (name == 'SIGKILL')}"


def import_paths() -> list[str]:
    """Where a worker finds what the caller can import."""
    paths = []
    for entry in sys.path:
        with suppress(OSError, TypeError):  # the current folder may be gone
            paths.append(str(Path(entry).absolute()))
    package_home = str(Path(__file__).parents[2])
    return paths if package_home in paths else [package_home, *paths]


def _start(connection: socket.socket) -> "subprocess.Popen[bytes]":
    """In a group of its own, so that Ctrl-C reaches the caller alone."""
    python = find_interpreter()
    paths = os.pathsep.join(import_paths())
    environment = {**KEEP_HEAP, **os.environ, **ONE_THREAD, "PYTHONPATH": paths}
    arguments = ["-P", "-m", "tilert.pool.worker", str(connection.fileno())]
    launch = partial(subprocess.Popen[bytes], bufsize=0, stdin=subprocess.PIPE, env=environment)
    if sys.platform == "win32":
        # A virtual environment's python.exe only launches another process, which lacks the socket.
        launched = environment | {"__PYVENV_LAUNCHER__": python.path}
        flags = subprocess.CREATE_NEW_PROCESS_GROUP
        process = launch([python.base, *arguments], env=launched, creationflags=flags)
        assert process.stdin
        process.stdin.write(connection.share(process.pid).hex().encode() + b"\n")
        return process
    return launch([python.path, *arguments], pass_fds=[connection.fileno()], process_group=0)
