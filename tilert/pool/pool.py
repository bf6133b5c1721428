"""The process's one pool. It owns the shared arena, and runs one Program at a time."""

import threading
from collections.abc import Sequence
from time import perf_counter_ns
from typing import Any

from tilert import forking
from tilert.errors import InputError
from tilert.pool.claims import Claims
from tilert.pool.crew import IDLE_SECONDS, Crew
from tilert.pool.dispatch import Dispatch
from tilert.pool.ports import Input, Output
from tilert.pool.program import Program
from tilert.pool.staging import Staging
from tilert.pool.supplies import Supplies
from tilert.pool.watch import Observation, Watch


class Pool:
    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._turn = threading.RLock()
        """It knows its owner, so it can be released wherever a Ctrl-C strikes."""
        self._is_busy = False
        """Whether the owner of the turn is using it. The same thread may come in again."""
        self._users: set[int] = set()
        self._is_untidy = False
        self._crew = Crew()
        self._supplies = Supplies(self._crew)
        self._staging = Staging(self._supplies)
        self._claims: Claims | None = None

    @property
    def pids(self) -> list[int]:
        return [worker.process.pid for worker in list(self._crew.workers)]

    def run(
        self,
        user: int,
        program: Program,
        inputs: Sequence[Input],
        watch: Watch,
        into: Sequence[Output | None] = (),
    ) -> list[Any]:
        """Workers stay until every `user` has left."""
        try:
            while not self._turn.acquire(timeout=min(watch.remaining() or 1, IDLE_SECONDS)):
                pass
            if self._is_busy:
                raise InputError("a run in workers cannot begin inside another, as in a callback")
            try:
                self._is_busy = True
                self._users.add(user)
                while (outputs := self._run(program, inputs, watch, into)) is None:
                    pass
                return outputs
            finally:
                self._is_busy = False
        finally:
            try:  # noqa: SIM105 - no Python call may come first, or a Ctrl-C could strike in it
                self._turn.release()
            except RuntimeError:
                pass
            self._tidy()

    def warm(self, user: int, workers: int) -> None:
        """Starts workers ahead of a run, so that they import while the caller compiles."""
        if len(self._crew.workers) < workers and not self._is_busy and self._turn.acquire(False):
            try:
                self._is_busy = True
                self._users.add(user)
                self._crew.muster(workers)
            finally:
                self._is_busy = False
                self._turn.release()

    def leave(self, user: int) -> None:
        """Never waits for a run, since the garbage collector may call it in the middle of one."""
        if user in self._users:
            self._users.discard(user)
            self._is_untidy = True
            self._tidy()

    def disown(self) -> None:
        """In a forked child: the workers and the arena stay the parent's."""
        for worker in self._crew.workers:
            worker.disown()
            worker.process.returncode = 0  # not ours to wait for
        self._reset()

    def _run(
        self, program: Program, inputs: Sequence[Input], watch: Watch, into: Sequence[Output | None]
    ) -> list[Any] | None:
        """None if the run was to be timed, and a worker took its timings to the grave."""
        started = perf_counter_ns()
        claims = self._claims = self._claims or Claims()
        transfer = self._staging.transfer(program, inputs, into, watch)
        try:
            transfer.copy_in(inputs)
            dispatch = Dispatch(self._crew, self._supplies, claims, program, transfer, watch)
            dispatch.complete()
            outputs = transfer.copy_out(into)
            if watch.observations is not None:
                stopped, workers = perf_counter_ns(), self._crew.workers[: program.plan.workers]
                parting = self._crew.park(watch)
                if dispatch.recovered or parting.deaths:
                    return None
                lanes = [parting.lanes[worker] for worker in workers]
                watch.observations.append(Observation(program.plan, started, stopped, lanes))
            return outputs
        finally:
            self._staging.give_back(program, transfer)

    def _tidy(self) -> None:
        """Frees what departed users had. If a run is under way, it does this when it ends."""
        while self._is_untidy and not self._is_busy and self._turn.acquire(blocking=False):
            try:
                self._is_busy, self._is_untidy = True, False
                if not self._users:
                    self._crew.stop()
                    self._claims = None
                self._staging.clear()
            finally:
                self._is_busy = False
                self._turn.release()


POOL = Pool()
forking.in_child(POOL.disown)
