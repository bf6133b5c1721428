"""The caller's handle on one worker process."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tilert.errors import WorkerError
from tilert.pool import channel
from tilert.pool.memory import Block

ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)
"""Otherwise BLAS takes every core in every worker."""
KEEP_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(32 << 20)}
"""Otherwise glibc maps fresh pages for the temporaries of each NumPy tile."""


class Worker:
    """Started with `-m`: `fork` hangs with BLAS threads, and `spawn` reruns the user's script."""

    def __init__(self) -> None:
        self.programs: set[int] = set()
        self.blocks: set[str] = set()
        """What it has been sent."""
        try:
            ours, theirs = socket.socketpair()
            self.channel = channel.Channel(ours)
            with theirs:
                self.process = _start(theirs)
        except OSError as error:
            raise WorkerError(f"cannot start a worker ({error}); workers=0 needs none") from error

    def attach(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            if block.name not in self.blocks:
                message = channel.encode(channel.Attach(block.name, block.nbytes, block.writable))
                self.channel.send(message, block.descriptor)
                self.blocks.add(block.name)

    def forget(self, programs: set[int], blocks: set[str]) -> None:
        message = channel.Forget(list(programs & self.programs), list(blocks & self.blocks))
        if message.programs or message.blocks:
            self.programs -= programs
            self.blocks -= blocks
            self.channel.send(channel.encode(message))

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

    def obituary(self) -> str:
        """How it ended, once its socket has closed."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout=1)
        code = self.process.returncode
        if code is None or code >= 0:
            return f"worker {self.process.pid} exited with code {code}"
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        hint = " (the system does that when memory runs out)" if name == "SIGKILL" else ""
        return f"worker {self.process.pid} was killed by {name}{hint}"


def _start(connection: socket.socket) -> "subprocess.Popen[bytes]":
    """In a group of its own, so that Ctrl-C reaches the caller alone."""
    package_home = str(Path(__file__).parents[2])
    paths = [os.fspath(Path(entry).absolute()) for entry in sys.path]
    paths = paths if package_home in paths else [package_home, *paths]
    environment = {**KEEP_HEAP, **os.environ, **ONE_THREAD, "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-P", "-m", "tilert.pool.worker", str(connection.fileno())]
    if sys.platform == "win32":
        flags = subprocess.CREATE_NEW_PROCESS_GROUP
        process = subprocess.Popen(
            command, 0, stdin=subprocess.PIPE, env=environment, creationflags=flags
        )
        process.stdin.write(connection.share(process.pid).hex().encode() + b"\n")
        return process
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        env=environment,
        pass_fds=[connection.fileno()],
        process_group=0,
    )
