"""Starts one worker process, and is the caller's handle on it."""

import os
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import NamedTuple
from weakref import WeakSet

from tilert.errors import WorkerError
from tilert.host import fill_standard_descriptors
from tilert.pool import channel
from tilert.pool.interpreter import find_interpreter
from tilert.runtime.locks import STARTING_WORKERS

WORKER_PROGRAM = "-m", "tilert.pool.worker"
"""The arguments that tell Python what a worker runs."""
ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)
"""Environment variables for a worker. Without them, BLAS takes every core in every worker."""
KEEP_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(32 << 20)}
"""Environment variables that make glibc keep up to 32 MiB of freed memory. Without them, it maps
fresh pages for the temporary arrays of each NumPy tile."""
DYING_SECONDS = 0.5
"""How long the caller waits for the exit status of a worker whose socket has closed."""

_workers: WeakSet["Worker"] = WeakSet()


class Death(NamedTuple):
    """How a worker ended. `cause` completes a sentence that begins "a worker"."""

    cause: str
    started: float
    """When the worker was started, by `time.monotonic`."""


class Worker:
    """A worker process, its channel, and the caller's record of what it has been sent.

    It is started with `python -m`, because `fork` hangs with BLAS threads, and the `spawn` method
    of `multiprocessing` runs the user's script again.
    """

    def __init__(self) -> None:
        self.programs: set[int] = set()
        """The numbers of the programs that it has loaded."""
        self.loading: set[int] = set()
        """The numbers of the programs that it has been sent, and has not yet answered for."""
        self.blocks: set[str] = set()
        """The names of the blocks and files that it has mapped."""
        self.binding: channel.Bind | None = None
        """The Bind that is in force, if any."""
        self.ready_since: float | None = None
        """When the caller learnt that it has finished starting, by `time.monotonic`."""
        self.idle_since = self._started = monotonic()
        try:
            with STARTING_WORKERS:
                fill_standard_descriptors()
                ours, theirs = socket.socketpair()
                with theirs, ExitStack() as undo:
                    self.channel = channel.Channel(undo.enter_context(ours))
                    self.process = _start(theirs)
                    undo.pop_all()
                _workers.add(self)
        except OSError as error:
            raise WorkerError(f"cannot start a worker ({error}); workers=0 needs none") from error

    def stop(self) -> None:
        """Kills and reaps the process. A worker holds nothing that needs an orderly exit."""
        self.process.kill()
        self.process.wait()
        self.disown()

    def disown(self) -> None:
        """Closes this process's ends of the worker's socket and of its standard input."""
        if sys.platform == "win32":
            # The socket is a TCP connection. A reset frees its two ports at once.
            with suppress(OSError):
                linger = struct.pack("HH", True, 0)
                self.channel.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        self.channel.socket.close()
        if self.process.stdin:
            with suppress(OSError):
                self.process.stdin.close()

    def death(self) -> Death:
        """Finds out how the worker ended, once its socket has closed."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(DYING_SECONDS)
        return Death(describe_exit(self.process.returncode), self._started)


def disown_workers() -> None:
    """Lets go of all workers in a forked child, whoever had them at the time."""
    for worker in list(_workers):
        worker.disown()
        worker.process.returncode = 0  # Only the parent can wait for this process.


def describe_exit(code: int | None) -> str:
    """Puts a process's return code in words. None means that the process is still running."""
    if code is None:
        return "closed its connection"
    if code >= 0:  # Windows reports a crash as a status such as 0xc0000005.
        return f"exited with code {code if code < 256 else hex(code)}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hint = " (the system does that when memory runs out: try a lower memory_limit)"
    return f"was killed by {name}{hint * (name == 'SIGKILL')}"


def import_paths() -> list[str]:
    """The absolute paths from which a worker can import whatever the caller can."""
    paths = []
    for entry in sys.path:
        with suppress(OSError, TypeError):  # The current folder may be gone.
            paths.append(str(Path(entry).absolute()))
    package_home = str(Path(__file__).parents[2])
    return paths if package_home in paths else [package_home, *paths]


def _start(connection: socket.socket) -> "subprocess.Popen[bytes]":
    """Starts a worker in a process group of its own, so that Ctrl-C reaches the caller alone."""
    python = find_interpreter()
    paths = os.pathsep.join(import_paths())
    environment = {**KEEP_HEAP, **os.environ, **ONE_THREAD, "PYTHONPATH": paths}
    arguments = ["-P", *WORKER_PROGRAM, str(connection.fileno())]
    popen: Callable[..., subprocess.Popen[bytes]] = subprocess.Popen
    launch = partial(popen, bufsize=0, stdin=subprocess.PIPE, env=environment)
    if sys.platform == "win32":
        # A virtual environment's python.exe only launches another process, which lacks the socket.
        launched = environment | {"__PYVENV_LAUNCHER__": python.path}
        flags = subprocess.CREATE_NEW_PROCESS_GROUP
        process = launch([python.base, *arguments], env=launched, creationflags=flags)
        assert process.stdin
        process.stdin.write(connection.share(process.pid).hex().encode() + b"\n")
        return process
    return launch([python.path, *arguments], pass_fds=[connection.fileno()], process_group=0)
