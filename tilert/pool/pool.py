"""The process's one pool. It owns the shared arena, and runs one Program at a time."""

import atexit
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from time import perf_counter_ns
from weakref import WeakValueDictionary

import numpy as np

from tilert.errors import RunTimeout, WorkerError
from tilert.kernels.native.driver import RUN_BITS, TILE_BITS, Control
from tilert.pool import channel
from tilert.pool.crew import Crew, Died
from tilert.pool.memory import Block
from tilert.pool.process import Worker
from tilert.pool.program import Program, typed
from tilert.pool.watch import Observation, Watch
from tilert.region import Array

PARKING_SECONDS = 0.5
"""After a tile fails, workers that take longer than this to leave the run are replaced."""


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
        self, user: int, program: Program, inputs: Sequence[Array], watch: Watch
    ) -> list[Array]:
        """Workers stay until every `user` has left."""
        with self._my_turn(watch):
            self._users.add(user)
            try:
                outputs, failure = self._attempt(program, inputs, watch)
            except Died as death:
                self._crew.stop()
                raise WorkerError(f"{death}{self._unfinished(program)}") from None
            except BaseException:  # a timeout or Ctrl-C, perhaps in the middle of a message
                self._crew.stop()
                raise
        if failure:
            raise failure
        return outputs

    def leave(self, user: int) -> None:
        """Never waits, since the garbage collector may call it in the middle of a run."""
        self._users.discard(user)
        if self._turn.acquire(blocking=False):
            try:
                self._staging = None
                if self._users:
                    with suppress(Died):
                        self._prune(Watch())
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
    def _my_turn(self, watch: Watch) -> Iterator[None]:
        if not self._turn.acquire(timeout=watch.remaining() or -1):
            raise watch.expired()
        try:
            yield
        finally:
            self._turn.release()

    def _attempt(
        self, program: Program, inputs: Sequence[Array], watch: Watch
    ) -> tuple[list[Array], Exception | None]:
        """The outputs, or what a worker reported. Either way the pool is fit for another run."""
        plan, started = program.plan, perf_counter_ns()
        workers = self._crew.muster(plan.workers)
        control, staging = self._reserve(program)
        words = control.data.view(np.int64)
        done, _, *ports = (staging.data[start:stop] for start, stop in program.image.staging)
        done[:] = words[Control.CLAIM] = 0
        if failure := self._load(workers, program, watch):
            return [], self._recover(workers, failure)
        for port, spec, array in zip(ports, plan.inputs.values(), inputs, strict=False):
            typed(port, spec)[...] = array

        self._run = self._run % ((1 << RUN_BITS) - 1) + 1
        timed = watch.observations is not None
        run = channel.Run(program.number, staging.name, control.name, self._run, timed)
        if program.image.code:
            words[Control.FINISHED] = 0
            words[Control.CLAIM] = self._run << TILE_BITS
            self._crew.tell(workers, channel.encode(run), watch)
            failure = self._await(1, watch)
        else:
            failure = self._deal_out(workers, program, run, watch)
        if failure:
            words[Control.CLAIM] = 0
            return [], self._recover(workers, failure)

        results = zip(ports[len(inputs) :], plan.outputs.values(), strict=True)
        outputs = [typed(port, spec).copy() for port, spec in results]
        if watch.observations is not None:
            stopped = perf_counter_ns()
            lanes = [parked.timings for parked in self._crew.park(workers, watch)]
            watch.observations.append(Observation(plan, started, stopped, lanes))
        return outputs, None

    def _reserve(self, program: Program) -> tuple[Block, Block]:
        nbytes = program.image.staging[-1][1]
        if self._control is None:
            self._control = Block(Control.WORDS * 8)
        if self._staging is None or self._staging.nbytes < nbytes:
            self._staging = None  # free the old one first
            self._staging = Block(nbytes)
        return self._control, self._staging

    def _load(self, workers: list[Worker], program: Program, watch: Watch) -> Exception | None:
        """Sends workers whatever they lack."""
        assert self._control
        assert self._staging
        staging = self._staging.name
        if all(program.number in x.programs and staging in x.blocks for x in workers):
            return None
        blocks = {block.name: block for block in (self._control, self._staging)} | program.blocks
        self._programs[program.number] = program
        self._blocks.update(blocks)
        self._prune(watch)
        for worker in workers:
            with self._crew.talking_to(worker, watch):
                worker.attach(blocks.values())
        new = [worker for worker in workers if program.number not in worker.programs]
        self._crew.tell(new, channel.encode(channel.Load(program.number, program.pickled)), watch)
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
        return None

    def _await(self, answers: int, watch: Watch) -> Exception | None:
        for _ in range(answers):
            _, message = self._crew.listen(watch)
            if isinstance(message, channel.Failed):
                return message.error
        return None

    def _recover(self, workers: list[Worker], failure: Exception) -> Exception:
        try:
            self._crew.park(workers, Watch(PARKING_SECONDS))
        except (Died, RunTimeout):
            self._crew.stop()
        return failure

    def _unfinished(self, program: Program) -> str:
        """Names the first tile that was claimed and never finished."""
        if self._control and self._staging:
            claimed = int(self._control.data.view(np.int64)[Control.CLAIM]) % (1 << TILE_BITS)
            for job, first, _ in program.plan.numbered():
                if not self._staging.data[first : min(first + job.tiles, claimed)].all():
                    return f" while the run was at {job.calls[-1].label}"
        return ""


POOL = Pool()
atexit.register(POOL.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.disown)
