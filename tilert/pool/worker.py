"""The main program of a worker process, which answers the caller's messages by computing tiles.

It imports neither onnx nor the user's script.
"""

import os
import socket
import sys
from contextlib import suppress
from time import perf_counter
from traceback import format_exc

from tilert.errors import TilertError, WorkerError
from tilert.host import fill_standard_descriptors, release_free_memory
from tilert.pool import channel, watchdog
from tilert.pool.claims import Claims
from tilert.runtime.context import explain
from tilert.runtime.driver import TileState
from tilert.runtime.executor import Executor, TileFailure, Timing
from tilert.runtime.memory import MemoryBlock, private_bytes
from tilert.scheduler.plan import ARENA
from tilert.storage.mapping import open_movable

MIN_AWAKE, MAX_AWAKE = 1e-3, 20e-3
"""After a run, a worker stays awake for as many seconds as the run took, within these bounds. The
next run of a loop then finds it on its core: waking an idle core of a virtual machine can take
milliseconds."""


class WorkerLoop:
    """A worker's state: the blocks that it has mapped, and an Executor for each loaded program."""

    def __init__(self, connection: channel.Channel) -> None:
        self._channel = connection
        self._blocks: dict[str, MemoryBlock] = {}
        self._executors: dict[int, Executor] = {}
        self._scratch = private_bytes(0)
        self._bound: tuple[Executor, channel.Bind] | None = None
        """The Executor that runs next, and its Bind. No other Executor holds on to any buffers."""
        self._timings: list[Timing] = []

    def serve(self) -> None:
        """Handles messages until the connection closes, and reports any error to the caller."""
        self._answer(channel.Ready())
        while True:
            message = self._channel.receive()
            try:
                self._handle(message)
            except TileFailure as failure:
                self._answer(channel.Failed(explain(failure), is_worker_usable=True))
            except TilertError as error:
                self._answer(channel.Failed(error, is_worker_usable=False))
            except Exception:
                report = WorkerError(f"a worker failed:\n{format_exc().rstrip()}")
                self._answer(channel.Failed(report, is_worker_usable=False))

    def _answer(self, message: object) -> None:
        self._channel.send(channel.encode(message))

    def _handle(self, message: object) -> None:
        match message:
            case int():
                assert self._bound
                started = perf_counter()
                if self._bound[0].drive(message):
                    self._channel.send(channel.FINISHED)
                self._channel.poll(min(max(perf_counter() - started, MIN_AWAKE), MAX_AWAKE))
            case channel.Share(tiles):
                self._compute_share(tiles)
                self._channel.send(channel.FINISHED)
            case channel.Bind():
                self._bind(message)
            case channel.Attach(name, nbytes, writable, path):
                descriptor = self._channel.receive_descriptor()
                if descriptor is None and path:
                    descriptor = open_movable(path, os.O_RDWR if writable else os.O_RDONLY)
                self._blocks[name] = MemoryBlock(nbytes, descriptor, name, writable)
                self._blocks[name].close_descriptor()
            case channel.Load(program, pickled, paths):
                sys.path += [path for path in paths if path not in sys.path]
                self._executors[program] = Executor(pickled.unpack(self._blocks), self._blocks)
                self._answer(channel.Loaded(program))
            case channel.Forget(programs, blocks, trims_heap):
                self._unbind()
                self._executors = {n: x for n, x in self._executors.items() if n not in programs}
                self._blocks = {n: x for n, x in self._blocks.items() if n not in blocks}
                self._scratch = private_bytes(0)
                if trims_heap:
                    release_free_memory()
            case channel.Park():
                self._answer(channel.Parked(self._timings))
                self._timings.clear()

    def _compute_share(self, tiles: range) -> None:
        """Computes a fixed share of the tiles, where there is no driver to claim them.

        The done bytes are set without atomics, so the caller relies on them only once this process
        has answered or died.
        """
        assert self._bound
        executor, binding = self._bound
        done = self._blocks[binding.blocks[0]].data
        claims = Claims(self._blocks[binding.control])
        for tile in tiles:
            if not done[tile] and not claims.closed:
                done[tile] = TileState.BEGUN
                executor.compute(tile)
                done[tile] = TileState.DONE

    def _bind(self, binding: channel.Bind) -> None:
        self._unbind()
        executor = self._executors[binding.program]
        if self._scratch.size < binding.scratch_bytes:
            self._scratch = private_bytes(binding.scratch_bytes)
        executor.resize(binding.numbers)
        done, arena, *others = [self._blocks[name].data for name in binding.blocks]
        _, arena_start, *starts = binding.starts
        executor.bind_within([arena, self._scratch, *others], [arena_start, 0, *starts])
        if executor.has_driver:
            executor.attach(self._blocks[binding.control].data, done)
        executor.timings = self._timings if binding.timed else None
        self._bound = executor, binding

    def _unbind(self) -> None:
        if self._bound:
            self._bound[0].unbind(ARENA)
        self._bound = None


def _connect() -> socket.socket:
    """The socket to the caller, which is inherited, or on Windows described on standard input."""
    if sys.platform == "win32":
        return socket.fromshare(bytes.fromhex(sys.stdin.readline()))
    return socket.socket(fileno=int(sys.argv[1]))


def main() -> None:
    fill_standard_descriptors()
    connection = _connect()
    connection.set_inheritable(False)
    watchdog.exit_with_caller()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # it ends unflushed
    if sys.platform == "linux":
        # A batch process does not displace the caller when it wakes, so the caller can go on to
        # wake the other workers.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with suppress(EOFError, OSError):
        WorkerLoop(channel.Channel(connection)).serve()
    os._exit(0)


if __name__ == "__main__":
    main()
