"""Turns graphs into programs, and runs those in workers or in the calling thread."""

import threading
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakSet, finalize

from tilert import debug, forking
from tilert.errors import MemoryLimitError
from tilert.graph.constant import Constant
from tilert.graph.core import Graph
from tilert.jit.isa import Isa
from tilert.passes import optimise
from tilert.runtime.blas import ONE_BLAS_THREAD
from tilert.runtime.constants import ConstantStore
from tilert.runtime.context import RunContext
from tilert.runtime.inline import InlineRunner
from tilert.runtime.locks import STARTING_WORKERS
from tilert.runtime.memory import memory_for
from tilert.runtime.ports import Inputs, Into, runs_in_workers
from tilert.runtime.program import Program
from tilert.scheduler.plan import Plan, show_bytes
from tilert.scheduler.problem import Target
from tilert.scheduler.schedule import schedule

if TYPE_CHECKING:
    from tilert.pool.pool import WorkerPool

_engines: WeakSet["Engine"] = WeakSet()


class Engine:
    def __init__(self, target: Target, isa: Isa | None, *, winograd: bool) -> None:
        self.target, self.isa, self.winograd = target, isa, winograd
        self.store = ConstantStore()
        self.lock = threading.RLock()
        """Held only for a moment, while a cache of plans is touched."""
        self._idle: list[InlineRunner] = []
        self._is_closed = False
        self._pool: WorkerPool | None = None
        _engines.add(self)

    def execute(
        self, program: Program, inputs: Inputs, context: RunContext, into: Into
    ) -> list[Any]:
        """Returns each output's array, or what `into` has for it."""
        try:
            if runs_in_workers(program.plan):
                return self._joined_pool().run(id(self), program, inputs, context, into)
            try:
                inline = self._idle.pop()
            except IndexError:
                inline = InlineRunner()
            try:
                return inline.run(program, inputs, context, into)
            finally:
                self._idle.append(inline)
        finally:
            if self._is_closed:  # by another thread, perhaps before this run took anything
                self.close()

    def program(self, compiled: "CompiledGraph", context: RunContext) -> Program:
        recipes = compiled.recipes  # read first, since the winner drops them after it has won
        if compiled.program is None:
            if runs_in_workers(compiled.plan):
                self._joined_pool().warm(id(self), compiled.plan.workers)
            # More threads would spin on the workers' cores afterwards.
            with ONE_BLAS_THREAD, memory_for("the model's constants"):
                program = Program(compiled.plan, recipes, self.store, self.isa, context.remaining)
            compiled.program, compiled.recipes = compiled.program or program, {}
        return compiled.program

    def close(self) -> None:
        self._is_closed = True
        self._idle.clear()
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


class CompiledGraph:
    """A graph's plan. Its constants are made, and its kernels compiled, only for a run."""

    def __init__(self, engine: Engine, graph: Graph, isolated: bool, reserved_bytes: int) -> None:
        """`isolated` asks for a worker however small the work, if the user left the choice."""
        self.program: Program | None = None
        target = engine.target
        if isolated and target.min_workers is not None:
            target = target._replace(min_workers=1)
        with memory_for("planning"):
            optimise(graph, target.isa, winograd=engine.winograd)
            self.plan, self.recipes = _schedule_with_reserve(graph, target, reserved_bytes)
        debug.show(debug.Level.PLANS, lambda: self.plan)


def _schedule_with_reserve(
    graph: Graph, target: Target, reserved_bytes: int
) -> tuple[Plan, dict[bytes, Constant]]:
    """Like `schedule`, with `reserved_bytes` of the limit kept free and counted in the peak."""
    if not reserved_bytes:
        return schedule(graph, target)
    rest = target.memory_limit - reserved_bytes
    try:
        plan, constants = schedule(graph, target._replace(memory_limit=max(rest, 1)))
    except MemoryLimitError as error:
        needed = (error.smallest_limit or 1) + reserved_bytes
    else:
        if rest > 0:
            return replace(plan, peak_bytes=plan.peak_bytes + reserved_bytes), constants
        needed = 1 + reserved_bytes
    raise MemoryLimitError(
        f"a memory_limit of {show_bytes(int(target.memory_limit))} is too small: the smallest "
        f"that works is {needed} bytes ({show_bytes(needed)}). Writing a shard of the destination "
        f"takes {show_bytes(reserved_bytes)} of that; smaller shards take less, and those of up "
        "to 2 MiB take nothing.",
        needed,
    )


def _unlock_after_fork() -> None:
    """Another thread may have held a lock, and that thread is not in the child."""
    for engine in _engines:
        engine.lock = threading.RLock()
        engine.store.reset()


forking.in_child(_unlock_after_fork)
