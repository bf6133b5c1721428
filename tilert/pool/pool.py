"""The process's one pool. It owns the shared arena, and runs one Program at a time."""

import atexit
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter_ns
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from tilert.errors import RunTimeout, WorkerError
from tilert.kernels.native.driver import RUN_BITS, TILE_BITS, Control
from tilert.pool import channel
from tilert.pool.crew import Crew, Died
from tilert.pool.memory import Block
from tilert.pool.ports import HUGE_BYTES, Input, Output
from tilert.pool.process import Worker
from tilert.pool.program import Program
from tilert.pool.transfer import Transfer
from tilert.pool.watch import Observation, Watch

SETTLING_SECONDS = 0.5
"""Between runs, workers that take longer than this to answer are replaced."""

_CLAIM, _FINISHED = int(Control.CLAIM), int(Control.FINISHED)


class Pool:
    def __init__(self) -> None:
        self._users: set[int] = set()
        self._reset()

    def _reset(self) -> None:
        self._turn = threading.Lock()
        self._crew = Crew()
        self._control: Block | None = None
        self._staging: Block | None = None
        self._run = 0
        self._programs: WeakValueDictionary[int, Program] = WeakValueDictionary()
        self._blocks: WeakValueDictionary[str, Block] = WeakValueDictionary()
        """Those that workers were sent, and that the caller still has."""

    @property
    def pids(self) -> list[int]:
        return [worker.process.pid for worker in self._crew.workers]

    def run(
        self,
        user: int,
        program: Program,
        inputs: Sequence[Input],
        watch: Watch,
        into: Sequence[Output | None] = (),
    ) -> list[Any]:
        """Workers stay until every `user` has left."""
        started = perf_counter_ns()
        if not self._turn.acquire(timeout=watch.remaining() or -1):
            raise watch.expired()
        try:
            self._users.add(user)
            transfer = Transfer(program, inputs, into, self._reserve, watch)
            try:
                transfer.copy_in()
                workers = self._compute(program, transfer, watch)
                outputs = transfer.copy_out()
                if watch.observations is not None:
                    stopped = perf_counter_ns()
                    with self._conversation(program, transfer):
                        lanes = [parked.timings for parked in self._crew.park(workers, watch)]
                    watch.observations.append(Observation(program.plan, started, stopped, lanes))
                return outputs
            finally:
                self._give_back(transfer)
        finally:
            self._turn.release()

    def leave(self, user: int) -> None:
        """Never waits, since the garbage collector may call it in the middle of a run."""
        self._users.discard(user)
        if self._turn.acquire(blocking=False):
            try:
                self._staging = None
                if self._users:
                    self._settle(self._prune)
                else:
                    self._crew.stop()
            finally:
                self._turn.release()

    def stop(self) -> None:
        self._crew.stop()

    def disown(self) -> None:
        """In a forked child: the workers and the arena stay the parent's."""
        for worker in self._crew.workers:
            worker.disown()
            worker.process.returncode = 0  # not ours to wait for
        self._reset()

    @contextmanager
    def _conversation(self, program: Program, transfer: Transfer) -> Iterator[None]:
        """If it breaks off, perhaps in the middle of a message, the workers are replaced."""
        try:
            yield
        except Died as death:
            self._crew.stop()
            raise WorkerError(f"{death}{self._unfinished(program, transfer)}") from None
        except BaseException:
            self._crew.stop()
            raise

    def _compute(self, program: Program, transfer: Transfer, watch: Watch) -> list[Worker]:
        self._control = control = self._control or Block.in_memory(Control.WORDS * 8)
        words = control.data.view(np.int64)
        transfer.done[:] = words[_CLAIM] = words[_FINISHED] = 0
        self._run = self._run % ((1 << RUN_BITS) - 1) + 1
        timed = watch.observations is not None
        run = channel.Run(program.number, transfer.extents, control.name, self._run, timed)
        with self._conversation(program, transfer):
            workers = self._crew.muster(program.plan.workers)
            failure = self._load(workers, program, {control.name: control} | transfer.blocks, watch)
            if not failure and program.image.code:
                words[_CLAIM] = self._run << TILE_BITS
                self._crew.tell(workers, channel.encode(run), watch)
                failure = self._await(1, watch, lambda: watch.report(program, words[_FINISHED]))
            elif not failure:
                failure = self._deal_out(workers, program, run, watch)
        if failure:
            words[_CLAIM] = 0
            self._settle(lambda brief: self._crew.park(workers, brief))
            raise failure
        watch.report(program, transfer.done.size)
        return workers

    def _reserve(self, nbytes: int) -> Block:
        if self._staging is None or self._staging.nbytes < nbytes:
            self._staging = None  # free the old one first
            self._settle(self._prune)
            self._staging = Block.in_memory(nbytes)
        return self._staging

    def _give_back(self, transfer: Transfer) -> None:
        """Ends the hold of workers on files, on outputs, and on the memory of a large run."""
        if self._staging and self._staging.nbytes >= HUGE_BYTES:
            self._staging = None
        kept = self._staging and self._staging.name
        if passing := [name for name in transfer.blocks if name != kept]:
            transfer.blocks.clear()
            for name in passing:
                self._blocks.pop(name, None)
            self._settle(self._prune)
            self._settle(lambda brief: self._crew.park(self._crew.workers, brief))

    def _settle(self, errand: Callable[[Watch], object]) -> None:
        """Housekeeping. If it does not go through at once, the workers are replaced instead."""
        try:
            errand(Watch(SETTLING_SECONDS))
        except BaseException as error:
            self._crew.stop()
            if not isinstance(error, Died | RunTimeout):
                raise

    def _load(
        self, workers: list[Worker], program: Program, blocks: dict[str, Block], watch: Watch
    ) -> Exception | None:
        """Sends workers whatever they lack."""
        if all(program.number in x.programs and x.blocks.issuperset(blocks) for x in workers):
            return None
        shipped = program.shipped()
        blocks = blocks | program.blocks
        self._programs[program.number] = program
        self._blocks.update(blocks)
        self._prune(watch)
        for worker in workers:
            with self._crew.talking_to(worker, watch):
                worker.attach(blocks.values())
        if new := [worker for worker in workers if program.number not in worker.programs]:
            self._crew.tell(new, channel.encode(channel.Load(program.number, shipped)), watch)
        if failure := self._await(len(new), watch):
            return failure
        for worker in new:
            worker.programs.add(program.number)
        return None

    def _prune(self, watch: Watch) -> None:
        """Makes workers let go of what the caller no longer has."""
        programs, blocks = set(self._programs), set(self._blocks)
        for worker in self._crew.workers:
            with self._crew.talking_to(worker, watch):
                worker.forget(worker.programs - programs, worker.blocks - blocks)

    def _deal_out(
        self, workers: list[Worker], program: Program, run: channel.Run, watch: Watch
    ) -> Exception | None:
        """Without atomics, each worker gets a fixed share of each stage, and a message for it."""
        first = 0
        for stage in program.plan.stages:
            end = first + sum(job.tiles for job in stage)
            busy = workers[: end - first]
            for tile, worker in enumerate(busy, first):
                share = run._replace(share=range(tile, end, len(busy)))
                self._crew.tell([worker], channel.encode(share), watch)
            if failure := self._await(len(busy), watch):
                return failure
            first = end
            watch.report(program, end)
        return None

    def _await(
        self, answers: int, watch: Watch, idle: Callable[[], None] | None = None
    ) -> Exception | None:
        for _ in range(answers):
            _, message = self._crew.listen(watch, idle)
            if isinstance(message, channel.Failed):
                return message.error
        return None

    def _unfinished(self, program: Program, transfer: Transfer) -> str:
        """Names the first tile that was claimed and never finished."""
        assert self._control
        claimed = int(self._control.data.view(np.int64)[_CLAIM]) % (1 << TILE_BITS)
        for job, first, _ in program.plan.numbered():
            if not transfer.done[first : min(first + job.tiles, claimed)].all():
                return f" while the run was at {job.calls[-1].label}"
        return ""


POOL = Pool()
atexit.register(POOL.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.disown)
