"""Makes plans executable, and runs them in workers or in the calling thread."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from math import prod
from typing import TYPE_CHECKING, Any
from weakref import WeakSet, finalize

from tilert import forking
from tilert.graph.constant import Constant
from tilert.graph.core import Graph
from tilert.jit.isa import Isa
from tilert.ops.movers import Mover
from tilert.runtime.blas import ONE_BLAS_THREAD
from tilert.runtime.constants import ConstantStore
from tilert.runtime.context import RunContext
from tilert.runtime.inline import RUNNERS
from tilert.runtime.locks import STARTING_WORKERS
from tilert.runtime.memory import memory_for
from tilert.runtime.ports import Inputs, Into, runs_in_workers
from tilert.runtime.program import Executable, Program
from tilert.runtime.worker_plan import WorkerPlan
from tilert.scheduler.plan import Plan
from tilert.scheduler.problem import SECONDS_WORTH_A_WORKER, Target
from tilert.sizes import current

if TYPE_CHECKING:
    from tilert.pool.pool import WorkerPool

LEAST_SECONDS_FOR_A_CELL = 0.1e-9
"""What a node takes for each cell of its output, even if it is fused into another."""

_engines: WeakSet["Engine"] = WeakSet()
"""Every living Engine, so that a forked child can renew their locks."""


class Engine:
    """What the plans of one Session share: its target, its constants and its means of running."""

    def __init__(self, target: Target, isa: Isa | None, *, winograd: bool) -> None:
        self.target, self.isa, self.winograd = target, isa, winograd
        self.store = ConstantStore()
        self.lock = threading.RLock()
        """Guards the Session's caches of segments. It is held only for a lookup or an update."""
        self._is_closed = False
        self._keeping_open: set[object] = set()
        """A token for each `kept_open` block that is under way."""
        self._pool: WorkerPool | None = None
        _engines.add(self)

    def execute(
        self, program: Program, inputs: Inputs, context: RunContext, into: Into
    ) -> list[Any]:
        """Runs a program. Returns a new array for each output, or else what `into` has for it."""
        try:
            if not runs_in_workers(program.plan):
                return RUNNERS.run(program, inputs, context, into)
            needs_workers = self.target.min_workers is None or context.timeout is not None
            return self._joined_pool().run(id(self), program, inputs, context, into, needs_workers)
        finally:
            # Another thread may have closed the Session before this run took its memory or workers,
            # so those are given back now.
            if self._is_closed and not self._keeping_open:
                self.close()

    @contextmanager
    def kept_open(self) -> Iterator[None]:
        """Within the block, a closed Engine keeps its workers from one program to the next."""
        token = object()
        try:
            self._keeping_open.add(token)
            yield
        finally:
            self._keeping_open.discard(token)
            if self._is_closed and not self._keeping_open:
                self.close()

    def executable(
        self, plan: Plan, steps: WorkerPlan, recipes: Mapping[bytes, Constant], context: RunContext
    ) -> Executable:
        """Compiles a plan's kernels and makes its constants, while its workers start."""
        if runs_in_workers(plan):
            self._joined_pool().warm(id(self), plan.workers)
        # Further BLAS threads would go on spinning afterwards, on the workers' cores.
        with ONE_BLAS_THREAD, memory_for("the model's constants"):
            return Executable(steps, recipes, self.store, self.isa, context.remaining)

    def expect(self, graph: Graph) -> None:
        """Starts workers while a graph is being optimised and planned, if it is sure to need some.

        It errs on the side of too few.
        """
        computed = (x for x in graph.computed() if not isinstance(x.op, Mover))
        seconds = sum(prod(map(current, x.shape)) for x in computed) * LEAST_SECONDS_FOR_A_CELL
        if seconds >= 2 * SECONDS_WORTH_A_WORKER and (workers := self.target.workers_for(seconds)):
            self._joined_pool().warm(id(self), min(workers, self.target.cores or workers))

    def close(self) -> None:
        """Frees the runners' memory, and leaves the pool."""
        self._is_closed = True
        RUNNERS.clear()
        if self._pool:
            self._pool.leave(id(self))

    def _joined_pool(self) -> "WorkerPool":
        """The process's pool. It is imported here, so that `workers=0` never loads it."""
        if self._pool is None:
            with STARTING_WORKERS:
                from tilert.pool.pool import POOL
            finalize(self, POOL.leave, id(self))
            self._pool = POOL
        return self._pool


def _unlock_after_fork() -> None:
    """Renews the locks in a forked child, since a thread that held one is not there to free it."""
    for engine in _engines:
        engine.lock = threading.RLock()
        engine.store.reset()
        engine._keeping_open.clear()


forking.in_child(_unlock_after_fork)
