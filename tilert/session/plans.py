"""Keeps the plans of one segment's graph, and chooses the one that runs each shape.

A graph without free sizes has one plan. Any other is run by flexible plans, each of which serves a
range of shapes. A shape gets a plan of its own, with chains, once the time that such a plan would
have saved comes to the time that it takes to make. All of them give the same bits.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from enum import IntEnum, auto
from typing import Any

from tilert import debug
from tilert.errors import MemoryLimitError
from tilert.garbage import rarely_collected
from tilert.graph.constant import Constant
from tilert.graph.core import Graph
from tilert.graph.free_sizes import at_sizes, has_free_sizes
from tilert.ops.base import TensorSpec
from tilert.passes import optimise
from tilert.runtime.context import RunContext
from tilert.runtime.memory import memory_for
from tilert.runtime.ports import port_specs, runs_in_workers
from tilert.runtime.program import Program
from tilert.scheduler.flexible import PER_SECOND, estimate_work, folded_seconds, schedule_flexibly
from tilert.scheduler.plan import Plan, show_bytes
from tilert.scheduler.problem import Target
from tilert.scheduler.schedule import schedule
from tilert.session.bodies import compile_bodies
from tilert.session.engine import Engine
from tilert.session.planned import Scheduled, ShapePlan
from tilert.sizes import Evaluator, map_sizes

COPIED_BYTES_PER_SECOND = 5e9
"""About how fast one core copies inputs to workers, and outputs back."""
PLANNING_SECONDS = 0.02
"""The time to make and load a plan of one shape, however few nodes it has."""
NODE_PLANNING_SECONDS = 0.5e-3
"""What each node adds to PLANNING_SECONDS."""
LEAST_SAVING = 0.01
"""The share of the work that a shape's own plan saves by its better cuts, even without chains."""
NOTICEABLE_SAVING = 0.03
"""A graph's first shape is often its only one. It gets its own plan if that saves this share."""
KEPT_SHAPES = 64
"""How many shapes keep a plan of their own, and how many their numbers for a flexible one."""
KEPT_RANGES = 16
"""How many flexible plans a graph keeps."""
COUNTED_SHAPES = 1024
"""For how many shapes the runs are counted, to tell when one has repaid a plan of its own."""


class Placement(IntEnum):
    """Where a plan runs. With `workers=0`, that is always the calling thread."""

    USUAL = auto()
    """In as many workers as the user has set, or else as many as the work is worth."""
    ISOLATED = auto()
    """As USUAL, but in a worker however small the work is, so that a timeout can end a kernel."""
    REPEATED = auto()
    """In workers only if that is faster or the plan has a custom operator, even if the user has set
    their number. This is for a loop's body, which would pay for the messages at every step."""


class LruCache(OrderedDict[Hashable, Any]):
    """A table by shape. When full, it drops the entry that was least recently put or moved."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity

    def put(self, shape: Hashable, entry: Any) -> None:
        self[shape] = entry
        self.move_to_end(shape)
        if len(self) > self._capacity:
            self.popitem(last=False)


class GraphPlans:
    """An optimised graph and its plans. A shape is given as the values of the graph's symbols."""

    def __init__(
        self, engine: Engine, graph: Graph, placement: Placement, *, is_lazy: bool = False
    ) -> None:
        """Optimises `graph` in place. If `is_lazy`, it keeps even a graph of fixed sizes, and
        plans it only on demand."""
        self._engine, self._placement = engine, placement
        self._target = engine.target
        if placement is Placement.REPEATED:
            self._target = engine.target._replace(min_workers=0)
        elif placement is Placement.ISOLATED and engine.target.min_workers is not None:
            self._target = engine.target._replace(min_workers=1)
        self._only: ShapePlan | None = None
        with _planning():
            optimise(graph, self._target.isa, winograd=engine.winograd)
            self._target = compile_bodies(graph, self._target, engine.isa, winograd=engine.winograd)
            self.planning_seconds = PLANNING_SECONDS + NODE_PLANNING_SECONDS * len(graph.computed())
            self._is_fixed = graph.sizes is None or not has_free_sizes(graph)
            if self._is_fixed:
                if graph.sizes:
                    graph = at_sizes(graph, graph.sizes.values, fixed=True)
                if is_lazy:
                    self._graph = graph
                else:
                    self._only = self.plan_alone(graph)
                return
        assert graph.sizes
        self._graph, self._traced = graph, tuple(graph.sizes.values)
        self._estimator: Evaluator | None = None
        self._folded_seconds = 0.0
        self._ranges: list[Scheduled] = []
        """The flexible plans, the latest first."""
        self._own, self._served = LruCache(KEPT_SHAPES), LruCache(KEPT_SHAPES)
        """The ShapePlans of shapes with a plan of their own, and of those in a flexible one."""
        self._runs = LruCache(COUNTED_SHAPES)

    def plan(self, values: Sequence[int]) -> Plan:
        """The plan that the next run of this shape will use."""
        return (self._only or self._choose(tuple(values), runs=0)).plan()

    def program(self, values: Sequence[int], context: RunContext) -> Program:
        """On first use, this compiles a plan's kernels and makes its constants.

        A run that is being profiled does not count, so that all runs of a profile use one plan.
        """
        choice = self._only or self._choose(tuple(values), runs=context.timed_plans is None)
        return choice.program(self._engine, context)

    def settled(self, values: Sequence[int]) -> Program | None:
        """The program that has run this shape, if all its later runs will take that too."""
        choice = self._only if self._is_fixed else self._own.get(tuple(values))
        return choice.made_program if choice else None

    def graph_at(self, values: Sequence[int]) -> Graph:
        """The optimised graph in plain numbers, which must not be changed."""
        return self._graph if self._is_fixed else at_sizes(self._graph, values, fixed=True)

    def ports(self, values: Sequence[int]) -> list[dict[str, TensorSpec]]:
        """The inputs and the outputs at a shape, told without a plan."""
        graph = self._graph
        specs = [
            {name: x.spec for name, x in side.items()} for side in (graph.inputs, graph.outputs)
        ]
        if self._is_fixed or not graph.sizes:
            return specs
        sizes = graph.sizes.fork(values)
        sizes.pin_all()
        return [{name: map_sizes(sizes.adopt, x) for name, x in side.items()} for side in specs]

    def plan_alone(self, graph: Graph, reserved_bytes: int = 0, **aims: Any) -> ShapePlan:
        """A plan for a graph of plain numbers, which keeps `reserved_bytes` of the limit free.

        `aims` are fields of the Target.
        """
        target = self._target._replace(**aims)
        with _planning():
            plan, recipes = _schedule_with_reserve(graph, target, reserved_bytes)
            if self._placement is Placement.REPEATED and _copies_outweigh_workers(plan):
                plan, recipes = schedule(graph, target._replace(workers=0))
        debug.show(debug.Level.PLANS, lambda: plan)
        return ShapePlan(Scheduled(plan, recipes))

    def _choose(self, shape: tuple[int, ...], runs: int) -> ShapePlan:
        """The plan for a shape's next run. `runs` is added to the count of that shape's runs.

        If a plan of its own takes 50 ms to make and would save 20 ms a run, the first two runs take
        a flexible plan, and the third gets its own. The graph's first shape may get one at once.
        """
        if self._is_fixed:
            self._only = self.plan_alone(self._graph)
            return self._only
        with self._engine.lock:
            choice: ShapePlan | None = self._own.get(shape)
            if choice:
                self._own.move_to_end(shape)
                return choice
            earlier, choice = self._runs.get(shape, 0), self._served.get(shape)
        if not (self._own or self._ranges):
            choice, is_own = self._first_choice(shape)
        else:
            is_own = self._has_repaid_a_plan(self._estimated_work(shape), earlier + 1)
            if is_own or choice is None:
                choice, is_own = self._new_choice(shape, is_own)
        with self._engine.lock:
            (self._own if is_own else self._served).put(shape, choice)
            self._runs.put(shape, 0 if is_own else earlier + runs)
        return choice

    def _first_choice(self, shape: tuple[int, ...]) -> tuple[ShapePlan, bool]:
        with _planning():
            work, saving = figures = estimate_work(graph := self.graph_at(shape), self._target)
            self._folded_seconds = folded_seconds(self._graph, self._target)
            is_noticeable = saving + self._folded_seconds * PER_SECOND >= NOTICEABLE_SAVING * work
            return self._new_choice(
                shape, is_noticeable or self._has_repaid_a_plan(figures, 1), graph
            )

    def _new_choice(
        self, shape: tuple[int, ...], is_own: bool, graph: Graph | None = None
    ) -> tuple[ShapePlan, bool]:
        """A flexible plan if that is wanted and possible, or else the shape's own; and which."""
        with _planning():
            if not is_own and (choice := self._within_a_range(shape)):
                return choice, False
            return self.plan_alone(graph or self.graph_at(shape)), True

    def _has_repaid_a_plan(self, figures: Sequence[int], runs: int) -> bool:
        work, saving = figures
        seconds = (saving + LEAST_SAVING * work) / PER_SECOND / max(self._target.workers, 1)
        return runs * (seconds + self._folded_seconds) >= self.planning_seconds

    def _estimated_work(self, shape: tuple[int, ...]) -> Sequence[int]:
        """`estimate_work` by formulas, which a Session with one shape never has to make."""
        if self._estimator is None:
            measured = at_sizes(self._graph, self._traced, fixed=False)
            assert measured.sizes
            figures = estimate_work(measured, self._target)
            self._estimator = Evaluator(measured.sizes.fork(self._traced), figures)
        return self._estimator(shape) or (0, 0)

    def _within_a_range(self, shape: tuple[int, ...]) -> ShapePlan | None:
        """Finds or makes a flexible plan that serves a shape. None if there can be none."""
        limit = self._target.memory_limit
        for scheduled in self._ranges:
            if choice := ShapePlan.within(scheduled, shape, limit):
                return choice
        if latest := self._ranges and self._ranges[0].flexible:
            debug.show(debug.Level.PLANS, lambda: f"New plan: {latest.evaluate.objection(shape)}")
        choice = self._plan_a_range(shape, self._target)
        is_step = self._placement is Placement.REPEATED
        if choice and is_step and _copies_outweigh_workers(choice.outline):
            choice = self._plan_a_range(shape, self._target._replace(workers=0))
        if choice is None:
            return None
        self._ranges = [choice.scheduled, *self._ranges[: KEPT_RANGES - 1]]
        debug.show(debug.Level.PLANS, choice.plan)
        return choice

    def _plan_a_range(self, shape: tuple[int, ...], target: Target) -> ShapePlan | None:
        graph = at_sizes(self._graph, shape, fixed=False)
        if (found := schedule_flexibly(graph, target)) is None:
            return None
        return ShapePlan.within(Scheduled(*found, graph.sizes), shape, target.memory_limit)


@contextmanager
def _planning() -> Iterator[None]:
    with memory_for("planning"), rarely_collected():
        yield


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
    """Like `schedule`, but keeps memory free for reading and writing chunked arrays.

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
        f"that works is {needed} bytes ({show_bytes(needed)}). Reading and writing chunks "
        f"takes {show_bytes(reserved_bytes)} of that; "
        "a destination with smaller shards takes less.",
        needed,
    )
