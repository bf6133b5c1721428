"""A worker process. It imports neither onnx nor the user's script."""

import os
import socket
import sys
import threading
from contextlib import suppress
from traceback import format_exc

import numpy as np

from tilert.errors import WorkerError
from tilert.pool import channel
from tilert.pool.executor import Executor, TileFailure, Timing
from tilert.pool.memory import Block, private_bytes
from tilert.pool.program import Extent
from tilert.pool.watch import explain
from tilert.scheduler.plan import ARENA

READY = channel.encode(channel.Ready())


class Server:
    def __init__(self, link: channel.Channel) -> None:
        self._link = link
        self._blocks: dict[str, Block] = {}
        self._executors: dict[int, Executor] = {}
        self._scratch = private_bytes(0)
        self._bound: tuple[int, list[Extent]] | None = None
        """The program that ran last and its buffers. Only that one holds on to any."""
        self._timings: list[Timing] = []

    def serve(self) -> None:
        while True:
            message = self._link.receive()
            try:
                self._handle(message)
            except TileFailure as failure:
                self._link.send(channel.encode(channel.Failed(explain(failure))))
            except Exception:
                error = WorkerError(f"a worker failed:\n{format_exc().rstrip()}")
                self._link.send(channel.encode(channel.Failed(error)))

    def _handle(self, message: object) -> None:
        match message:
            case channel.Run():
                if self._run(message):
                    self._link.send(READY)
            case channel.Attach(name, nbytes, writable):
                self._blocks[name] = Block(nbytes, self._link.receive_descriptor(), name, writable)
            case channel.Load(program, image):
                self._executors[program] = Executor(image.unpack(self._blocks), self._blocks)
                self._link.send(READY)
            case channel.Forget(programs, blocks):
                self._unbind()
                self._executors = {n: x for n, x in self._executors.items() if n not in programs}
                self._blocks = {n: x for n, x in self._blocks.items() if n not in blocks}
                self._scratch = private_bytes(0)
            case channel.Park():
                timings, self._timings = self._timings, []
                self._link.send(channel.encode(channel.Parked(timings)))

    def _run(self, run: channel.Run) -> bool:
        executor = self._executors[run.program]
        if self._bound != (run.program, run.extents):
            self._bind(executor, run)
        executor.timings = self._timings if run.timed else None
        if run.share is None:
            return executor.drive(run.number)
        for tile in run.share:
            executor.compute(tile)
        return True

    def _bind(self, executor: Executor, run: channel.Run) -> None:
        self._unbind()
        if self._scratch.size < executor.image.plan.scratch_bytes:
            self._scratch = private_bytes(executor.image.plan.scratch_bytes)
        done, arena, *others = (extent.within(self._blocks) for extent in run.extents)
        executor.bind(ARENA, [arena, self._scratch, *others])
        if executor.has_driver:
            executor.attach(self._blocks[run.control].data.view(np.int64), done)
        self._bound = run.program, run.extents

    def _unbind(self) -> None:
        if self._bound:
            self._executors[self._bound[0]].unbind(ARENA)
        self._bound = None


def _exit_with_caller(lifeline: int) -> None:
    """The pipe closes however the caller ends, and this works even during a stuck kernel."""
    with suppress(OSError):
        os.read(lifeline, 1)
    os._exit(0)


def _connect() -> socket.socket:
    if sys.platform == "win32":
        return socket.fromshare(bytes.fromhex(sys.stdin.readline()))
    return socket.socket(fileno=int(sys.argv[1]))


def main() -> None:
    connection = _connect()
    connection.set_inheritable(False)
    threading.Thread(target=_exit_with_caller, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with suppress(AttributeError, OSError):
        # Woken as a batch process, it does not displace the caller, who has others to wake.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with suppress(EOFError, OSError):
        Server(channel.Channel(connection)).serve()
    os._exit(0)


if __name__ == "__main__":
    main()
