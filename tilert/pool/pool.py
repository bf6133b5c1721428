"""The pool of workers that all Sessions of a process share. Each run leases some of them."""

import threading
from collections.abc import Callable
from operator import attrgetter
from time import monotonic
from typing import Any

from tilert import forking
from tilert.errors import InputError
from tilert.host import available_memory, usable_cores
from tilert.pool.admission import Demand, Ticket, admitted
from tilert.pool.group import POLL_SECONDS, WorkerGroup
from tilert.pool.process import Worker, disown_workers
from tilert.pool.runner import WorkerRunner
from tilert.pool.uploads import Uploads
from tilert.runtime import idling
from tilert.runtime.context import RunContext
from tilert.runtime.inline import InlineRunner
from tilert.runtime.ports import Inputs, Into
from tilert.runtime.program import Program

STARTING_SECONDS = 0.3
"""About how long a worker takes to start. Workers that save less are not worth the wait."""


class Lease(Ticket):
    """A run's ticket and, once that is admitted, its runner and workers."""

    def __init__(self, demand: Demand) -> None:
        super().__init__(demand)
        self.thread = threading.get_ident()
        self.in_force = threading.Lock()
        """Held by a `with` for as long as the run lasts. That no Ctrl-C can skip, so the pool finds
        out that the run has ended even if its thread never says so."""
        self.granted = threading.Lock()
        """Held until the lease is granted, so that its thread can wait for that."""
        self.granted.acquire()
        self.runner: WorkerRunner | None = None
        self.since = 0.0
        self.outlasts_a_user = False
        """Whether a user has left meanwhile, whose weights its workers may still have mapped."""

    def age(self, now: float) -> float:
        """For how many seconds it has had its workers, all of them started."""
        workers = self.runner.group.workers if self.runner else []
        return now - max([self.since, *(x.ready_since or now for x in workers)])


class WorkerPool:
    """Owns the workers and their shared memory, and lends them to runs as `admission.py` decides.

    A user is a number that stands for one Session. Workers stay until every user has left.
    Whatever moves between lists is taken out of one before it is put in the other. If a Ctrl-C
    strikes in between, it is garbage, and a worker that is collected ends.
    """

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        """Guards the lists below, and the idle workers. No tile is waited for under it."""
        self._is_busy = False
        """Whether the lock's owner is changing them. The lock alone would let that thread in again,
        from a finalizer."""
        self._leases: list[Lease] = []
        """Those of the running and the waiting runs, in the order they came."""
        self._idle = WorkerGroup()
        self._runners: list[WorkerRunner] = []
        """The idle runners. As with the idle workers, the one that was used last is the first."""
        self._users: set[int] = set()
        self._needs_clean_up = False
        """Whether a user has left since `_clean_up` last did its work."""
        self._cores = usable_cores()
        self._widest = 0
        """The most workers that one run has asked for. Idle ones beyond that are retired."""
        self._settled = 0.0
        self._warming = threading.Lock()
        self._timer = idling.IdleTimer(self.trim)

    @property
    def workers(self) -> list[Worker]:
        runners = [lease.runner for lease in self._leases]
        return [
            *(x for runner in runners if runner for x in runner.group.workers),
            *self._idle.workers,
        ]

    @property
    def pids(self) -> list[int]:
        return [worker.process.pid for worker in self.workers]

    def run(
        self,
        user: int,
        program: Program,
        inputs: Inputs,
        context: RunContext,
        into: Into,
        needs_workers: bool = True,
    ) -> list[Any]:
        """Waits for its turn, and runs a program in workers.

        Unless it `needs_workers`, a short run does not wait for workers that are still starting,
        and is done in the calling thread. Returns a new array for each output, or else what `into`
        has for it, filled.
        """
        plan, executable = program.plan, program.executable
        is_rigid = executable.has_custom_op or context.timed_plans is not None
        demand = Demand.of(executable.seconds, plan.workers, plan.peak_bytes, program, is_rigid)
        lease = Lease(demand)
        try:
            with lease.in_force:
                self._users.add(user)
                runner = self._await(lease, context)
                saving = executable.seconds * (1 - 1 / max(lease.count, 2))
                may_stay = not (needs_workers or is_rigid) and saving < STARTING_SECONDS
                if may_stay and not runner.group.are_ready(lease.count):
                    return InlineRunner().run(program, inputs, context, into)
                return runner.run(program, inputs, context, into, lease.count)
        finally:
            self._settle()

    def warm(self, user: int, workers: int) -> None:
        """Starts workers ahead of a run, so that they import while the caller compiles."""
        if len(self.workers) < workers and not self._warming.locked():
            with self._warming:
                self._users.add(user)
                self._widest = max(self._widest, workers)
                while len(self.workers) < workers:
                    worker = Worker()
                    with self._lock:
                        self._idle.workers.append(worker)

    def leave(self, user: int) -> None:
        """Notes that a user needs the workers no more.

        It never waits for a run, since the garbage collector may call it in the middle of one.
        """
        if user in self._users:
            self._users.discard(user)
            for lease in self._leases:
                lease.outlasts_a_user = True
            self._needs_clean_up = True
            self._settle()

    def trim(self, unused_since: float) -> bool:
        """Frees the arenas and the scratch memory that no run has used since then, and retires the
        workers that were needed only under load. Returns whether any more are kept."""
        self._settle(lambda: self._trim(unused_since))
        return bool(self._runners or self._leases)

    def disown(self) -> None:
        """Empties the pool in a forked child. The workers and their memory stay the parent's."""
        disown_workers()
        self._reset()

    def _await(self, lease: Lease, context: RunContext) -> WorkerRunner:
        """Queues a lease, and waits until it is granted."""

        def enqueue() -> None:
            if any(x.thread == lease.thread for x in self._leases):
                raise _nested()
            self._leases = [*self._leases, lease]
            self._widest = max(self._widest, lease.demand.most)

        if not self._settle(enqueue):
            raise _nested()
        while not lease.count:
            lease.granted.acquire(timeout=min(context.remaining() or 1, POLL_SECONDS))
            if not lease.count and monotonic() > self._settled + POLL_SECONDS / 2:
                self._settle()  # A run ahead of this one may have become overdue.
        assert lease.runner
        return lease.runner

    def _settle(self, change: Callable[[], None] | None = None) -> bool:
        """Takes back what ended runs had, makes a `change`, and grants the leases that are due.

        Returns False, having done nothing, if this thread is in the middle of that already.
        """
        with self._lock:
            if self._is_busy:
                return False
            try:
                self._is_busy = True
                ended = self._take_back()
                if change:
                    change()
                while self._needs_clean_up:
                    self._clean_up()
                self._grant(ended)
            finally:
                self._is_busy = False
        return self._settle() if self._needs_clean_up else True

    def _take_back(self) -> int:
        """Ends the leases that are no longer in force. Returns how many those were."""
        ended = [lease for lease in self._leases if not lease.in_force.locked()]
        for lease in ended:
            self._leases = [x for x in self._leases if x is not lease]
            self._needs_clean_up |= lease.outlasts_a_user
            if runner := lease.runner:
                workers, runner.group.workers = runner.group.workers, []
                runner.idle_since = now = monotonic()
                for worker in workers:
                    worker.idle_since = now
                self._idle.workers[:0] = workers
                self._runners.insert(0, runner)
                held = runner.arena.nbytes + lease.demand.nbytes
                if held >= idling.NOTICEABLE_BYTES or len(self._idle.workers) > self._widest:
                    self._timer.start()
        return len(ended)

    def _grant(self, ended: int) -> None:
        self._settled = now = monotonic()
        leases = self._leases
        if all(lease.count for lease in leases):
            return
        for lease in leases:
            if lease.count:
                lease.has_lasted(lease.age(now))
        for position, count in admitted(leases, self._cores, ended, available_memory):
            lease, idle = leases[position], self._idle
            runner = lease.runner or (self._runners.pop(0) if self._runners else WorkerRunner())
            if not all(worker.ready_since for worker in idle.workers[:count]):
                idle.collect()
                idle.workers.sort(key=lambda worker: not worker.ready_since)
            workers, idle.workers = idle.workers[:count], idle.workers[count:]
            runner.group.workers, lease.runner, lease.since = workers, runner, now
            lease.count = count
            lease.granted.release()

    def _clean_up(self) -> None:
        """Frees the memory of users that have left, and stops the workers if no user remains."""
        self._needs_clean_up = False
        while self._runners:
            self._runners.pop().close()
        if self._users:
            Uploads(self._idle).revoke([])
        else:
            self._idle.stop()
            self._timer.stop()
            self._widest = 0

    def _trim(self, unused_since: float) -> None:
        while self._runners and self._runners[-1].idle_since <= unused_since:
            self._runners.pop().close()
        idle, surplus = self._idle, len(self.workers) - self._widest
        unused = [x for x in idle.workers if x.idle_since <= unused_since]
        for worker in sorted(unused, key=attrgetter("idle_since"))[: max(surplus, 0)]:
            idle.remove(worker)
        Uploads(idle).rest([x for x in unused if x in idle.workers])


def _nested() -> InputError:
    return InputError("a run in workers cannot begin inside another, as in a callback")


POOL = WorkerPool()
forking.in_child(POOL.disown)
