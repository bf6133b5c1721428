"""The process's one pool. It owns the shared arena, and runs one Program at a time."""

import threading
from time import perf_counter_ns
from typing import Any

from tilert import forking
from tilert.errors import InputError
from tilert.pool.claims import Claims
from tilert.pool.dispatch import Dispatch
from tilert.pool.group import POLL_SECONDS, WorkerGroup
from tilert.pool.shared_arena import SharedArena
from tilert.pool.uploads import Uploads
from tilert.runtime.context import RunContext, TimedPlan
from tilert.runtime.ports import Inputs, Into
from tilert.runtime.program import Program


class WorkerPool:
    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        """It knows its owner, so it can be released wherever a Ctrl-C strikes."""
        self._is_busy = False
        """Whether the owner of the turn is using it. The same thread may come in again."""
        self._users: set[int] = set()
        self._needs_clean_up = False
        self._group = WorkerGroup()
        self._uploads = Uploads(self._group)
        self._shared_arena = SharedArena(self._uploads)
        self._claims: Claims | None = None

    @property
    def pids(self) -> list[int]:
        return [worker.process.pid for worker in list(self._group.workers)]

    def run(
        self, user: int, program: Program, inputs: Inputs, context: RunContext, into: Into
    ) -> list[Any]:
        """Workers stay until every `user` has left."""
        try:
            while not self._lock.acquire(timeout=min(context.remaining() or 1, POLL_SECONDS)):
                pass
            if self._is_busy:
                raise InputError("a run in workers cannot begin inside another, as in a callback")
            try:
                self._is_busy = True
                self._users.add(user)
                while (outputs := self._run(program, inputs, context, into)) is None:
                    pass
                return outputs
            finally:
                self._is_busy = False
        finally:
            try:  # noqa: SIM105 - no Python call may come first, or a Ctrl-C could strike in it
                self._lock.release()
            except RuntimeError:
                pass
            self._clean_up()

    def warm(self, user: int, workers: int) -> None:
        """Starts workers ahead of a run, so that they import while the caller compiles."""
        if len(self._group.workers) < workers and not self._is_busy and self._lock.acquire(False):
            try:
                self._is_busy = True
                self._users.add(user)
                self._group.ensure_workers(workers)
            finally:
                self._is_busy = False
                self._lock.release()

    def leave(self, user: int) -> None:
        """Never waits for a run, since the garbage collector may call it in the middle of one."""
        if user in self._users:
            self._users.discard(user)
            self._needs_clean_up = True
            self._clean_up()

    def disown(self) -> None:
        """In a forked child: the workers and the arena stay the parent's."""
        for worker in self._group.workers:
            worker.disown()
            worker.process.returncode = 0  # not ours to wait for
        self._reset()

    def _run(
        self, program: Program, inputs: Inputs, context: RunContext, into: Into
    ) -> list[Any] | None:
        """None if the run was to be timed, and a worker took its timings to the grave."""
        started = perf_counter_ns()
        claims = self._claims = self._claims or Claims()
        transfer = self._shared_arena.transfer(program, inputs, into, context)
        try:
            transfer.copy_in(inputs)
            dispatch = Dispatch(self._group, self._uploads, claims, program, transfer, context)
            dispatch.complete()
            outputs = transfer.copy_out(into)
            if context.timed_plans is not None:
                stopped, workers = perf_counter_ns(), self._group.workers[: program.plan.workers]
                parked = self._group.park(context)
                if dispatch.recovered or parked.deaths:
                    return None
                timings = [parked.timings[worker] for worker in workers]
                context.timed_plans.append(TimedPlan(program.plan, started, stopped, timings))
            return outputs
        finally:
            self._shared_arena.release(program, transfer)

    def _clean_up(self) -> None:
        """Frees what departed users had. If a run is under way, it does this when it ends."""
        while self._needs_clean_up and not self._is_busy and self._lock.acquire(blocking=False):
            try:
                self._is_busy, self._needs_clean_up = True, False
                if not self._users:
                    self._group.stop()
                    self._claims = None
                self._shared_arena.clear()
            finally:
                self._is_busy = False
                self._lock.release()


POOL = WorkerPool()
forking.in_child(POOL.disown)
