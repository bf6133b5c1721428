"""Turns graphs into plans and programs, and runs those in workers or in the calling thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import IntEnum, auto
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
from tilert.runtime.ports import Inputs, Into, port_specs, runs_in_workers
from tilert.runtime.program import Program
from tilert.scheduler.plan import Plan, show_bytes
from tilert.scheduler.problem import Target
from tilert.scheduler.schedule import schedule

if TYPE_CHECKING:
    from tilert.pool.pool import WorkerPool

COPIED_BYTES_PER_SECOND = 5e9
"""About how fast one core copies inputs to workers, and outputs back."""

_engines: WeakSet["Engine"] = WeakSet()
"""Every living Engine, so that a forked child can renew their locks."""


class Placement(IntEnum):
    """Where a plan runs. With `workers=0`, that is always the calling thread."""

    USUAL = auto()
    """In as many workers as the user has set, or else as many as the work is worth."""
    ISOLATED = auto()
    """The same, but in a worker however small the work is, so that a timeout can end a kernel."""
    REPEATED = auto()
    """In workers only if that is faster or the plan has a custom operator, even if the user has set
    their number. This is for a loop's body, which would pay for the messages at every step."""


class Engine:
    """What the plans of one Session share: its target, its constants and its means of running."""

    def __init__(self, target: Target, isa: Isa | None, *, winograd: bool) -> None:
        self.target, self.isa, self.winograd = target, isa, winograd
        self.store = ConstantStore()
        self.lock = threading.RLock()
        """Guards the Session's caches of segments. It is held only for a lookup or an update."""
        self._idle: list[InlineRunner] = []
        """The runners that no thread is using. Threads that run at once each take one."""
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

    def program(self, compiled: "CompiledGraph", context: RunContext) -> Program:
        """A graph's Program. On first use, this compiles its kernels and makes its constants.

        Threads may race to do so. They share the kernels and constants, and one Program is kept.
        """
        # The recipes are read first, since a thread that has set the program then drops them.
        recipes = compiled.recipes
        if compiled.program is None:
            if runs_in_workers(compiled.plan):
                self._joined_pool().warm(id(self), compiled.plan.workers)
            # Further BLAS threads would go on spinning afterwards, on the workers' cores.
            with ONE_BLAS_THREAD, memory_for("the model's constants"):
                program = Program(compiled.plan, recipes, self.store, self.isa, context.remaining)
            compiled.program, compiled.recipes = compiled.program or program, {}
        return compiled.program

    def close(self) -> None:
        """Frees the runners' memory, and leaves the pool."""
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
    """An optimised graph's plan, and its Program once `Engine.program` has made that for a run."""

    def __init__(
        self, engine: Engine, graph: Graph, placement: Placement, reserved_bytes: int
    ) -> None:
        """Optimises `graph` in place and plans it, keeping `reserved_bytes` of the limit free."""
        self.program: Program | None = None
        target = engine.target
        if placement is Placement.REPEATED:
            target = target._replace(min_workers=0)
        elif placement is Placement.ISOLATED and target.min_workers is not None:
            target = target._replace(min_workers=1)
        with memory_for("planning"):
            optimise(graph, target.isa, winograd=engine.winograd)
            self.plan, self.recipes = _schedule_with_reserve(graph, target, reserved_bytes)
            if placement is Placement.REPEATED and _copies_outweigh_workers(self.plan):
                inline = target._replace(workers=0)
                self.plan, self.recipes = _schedule_with_reserve(graph, inline, reserved_bytes)
        debug.show(debug.Level.PLANS, lambda: self.plan)


def _copies_outweigh_workers(plan: Plan) -> bool:
    """Whether a plan that may do without workers loses more by copying its ports than they save.

    That is so for a step that reads one row of a large input.
    """
    if not runs_in_workers(plan) or any(call.op.untrusted for call in plan.calls()):
        return False
    work = sum(job.tiles * job.tile_seconds for stage in plan.stages for job in stage)
    copying = sum(spec.nbytes for spec in port_specs(plan)) / COPIED_BYTES_PER_SECOND
    return copying > work * (1 - 1 / max(plan.workers, 2))


def _schedule_with_reserve(
    graph: Graph, target: Target, reserved_bytes: int
) -> tuple[Plan, dict[bytes, Constant]]:
    """Like `schedule`, but keeps memory free for writing the shards of a Zarr destination.

    Those `reserved_bytes` are taken from the limit, and counted in the plan's peak.
    """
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
    """Renews the locks in a forked child, since a thread that held one is not there to free it."""
    for engine in _engines:
        engine.lock = threading.RLock()
        engine.store.reset()
        engine._keeping_open.clear()


forking.in_child(_unlock_after_fork)
