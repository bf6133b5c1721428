"""The pool of workers that all Sessions of a process share. It runs one Program at a time."""

import threading
from time import perf_counter_ns
from typing import Any

from tilert import forking
from tilert.errors import InputError
from tilert.pool.claims import Claims
from tilert.pool.copier import Copier
from tilert.pool.dispatch import Dispatch
from tilert.pool.group import POLL_SECONDS, WorkerGroup
from tilert.pool.shared_arena import SharedArena
from tilert.pool.uploads import Uploads
from tilert.runtime.context import RunContext, TimedPlan
from tilert.runtime.ports import Inputs, Into
from tilert.runtime.program import Program


class WorkerPool:
    """Owns the workers and their shared memory, and lets threads take turns with them.

    A user is a number that stands for one Session. Workers stay until every user has left.
    """

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        """The thread that holds this may use the workers. An RLock knows its owner, so a thread can
        safely try to release it when a Ctrl-C has left it unsure whether it got it."""
        self._is_busy = False
        """Whether the lock's owner is using the workers. The lock alone would let that thread in
        again, from a callback or a finalizer."""
        self._users: set[int] = set()
        self._needs_clean_up = False
        """Whether a user has left since `_clean_up` last did its work."""
        self._group = WorkerGroup()
        self._uploads = Uploads(self._group)
        self._shared_arena = SharedArena(self._uploads)
        self._claims: Claims | None = None
        self._copier = Copier()

    @property
    def pids(self) -> list[int]:
        return [worker.process.pid for worker in list(self._group.workers)]

    def run(
        self, user: int, program: Program, inputs: Inputs, context: RunContext, into: Into
    ) -> list[Any]:
        """Waits for its turn, and runs a program in workers.

        Returns a new array for each output, or else what `into` has for it, filled.
        """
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
        """Notes that a user needs the workers no more.

        It never waits for a run, since the garbage collector may call it in the middle of one.
        """
        if user in self._users:
            self._users.discard(user)
            self._needs_clean_up = True
            self._clean_up()

    def disown(self) -> None:
        """Empties the pool in a forked child. The workers and their memory stay the parent's."""
        for worker in self._group.workers:
            worker.disown()
            worker.process.returncode = 0  # Only the parent can wait for this process.
        self._reset()

    def _run(
        self, program: Program, inputs: Inputs, context: RunContext, into: Into
    ) -> list[Any] | None:
        """Does one run. Returns None if it must be repeated, since a death spoiled its timings."""
        started = perf_counter_ns()
        claims = self._claims = self._claims or Claims()
        transfer = self._shared_arena.transfer(program, inputs, into, context)
        try:
            transfer.copy_in(inputs, into, self._copier)
            dispatch = Dispatch(self._group, self._uploads, claims, program, transfer, context)
            dispatch.complete()
            outputs = transfer.copy_out(into, self._copier)
            if context.timed_plans is not None:
                stopped, workers = perf_counter_ns(), self._group.workers[: program.plan.workers]
                parked = self._group.park(context)
                if dispatch.recovered or parked.deaths:
                    return None
                timings = [parked.timings[worker] for worker in workers]
                context.timed_plans.append(
                    TimedPlan(program.whole_plan(), started, stopped, timings)
                )
            return outputs
        finally:
            self._shared_arena.release(program, transfer)

    def _clean_up(self) -> None:
        """Frees the memory of users that have left, and stops the workers if no user remains.

        While a run is under way it does nothing, since that run calls it again at its end.
        """
        while self._needs_clean_up and not self._is_busy and self._lock.acquire(blocking=False):
            try:
                self._is_busy, self._needs_clean_up = True, False
                if not self._users:
                    self._group.stop()
                    self._copier.stop()
                    self._claims = None
                self._shared_arena.clear()
            finally:
                self._is_busy = False
                self._lock.release()


POOL = WorkerPool()
forking.in_child(POOL.disown)
