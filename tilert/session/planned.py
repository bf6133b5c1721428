"""A plan on its way to a run. Its kernels are compiled, and its constants made, on first use."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Self

from tilert.graph.constant import Constant
from tilert.graph.size_tensors import SizeTensor
from tilert.region import Array
from tilert.runtime.context import RunContext
from tilert.runtime.program import Executable, Program
from tilert.runtime.worker_plan import FlexiblePlan, worker_plan
from tilert.scheduler.plan import Plan
from tilert.session.engine import Engine
from tilert.sizes import SizeTracker


class Scheduled:
    """What the scheduler has made: a plan of one shape or, given its `sizes`, a flexible one."""

    def __init__(
        self, plan: Plan, recipes: Mapping[bytes, Constant], sizes: SizeTracker | None = None
    ) -> None:
        self.plan, self._recipes = plan, recipes
        tensors = [x for x in recipes.values() if isinstance(x, SizeTensor)]
        self.flexible = FlexiblePlan(plan, tensors, sizes) if sizes else None
        self._executable: Executable | None = None

    def executable(self, engine: Engine, context: RunContext) -> Executable:
        """Threads may race to make it. They share the kernels and constants, and one is kept."""
        # The recipes are read first, since a thread that has set the executable then drops them.
        recipes = self._recipes
        if self._executable is None:
            steps = self.flexible.worker_plan if self.flexible else worker_plan(self.plan)
            made = engine.executable(self.plan, steps, recipes, context)
            self._executable, self._recipes = self._executable or made, {}
        return self._executable


class ShapePlan:
    """The plan that runs one shape."""

    def __init__(self, scheduled: Scheduled) -> None:
        self.scheduled, self.outline = scheduled, scheduled.plan
        self._values: Sequence[int] = ()
        self._numbers: Array | None = None
        self.made_program: Program | None = None
        """What `program` has returned, once it has been called."""

    @classmethod
    def within(cls, scheduled: Scheduled, values: Sequence[int], limit: float) -> Self | None:
        """A flexible plan at the shape with these free sizes, or None if it does not serve that."""
        if not (found := scheduled.flexible and scheduled.flexible.at(values, limit)):
            return None
        self = cls(scheduled)
        (self.outline, self._numbers), self._values = found, values
        return self

    def plan(self) -> Plan:
        flexible = self.scheduled.flexible
        return flexible.filled(self.outline, self._values) if flexible else self.outline

    def program(self, engine: Engine, context: RunContext) -> Program:
        if self.made_program is None:
            executable = self.scheduled.executable(engine, context)
            flexible = self.scheduled.flexible
            filled = partial(flexible.filled, self.outline, self._values) if flexible else None
            self.made_program = Program(executable, self.outline, self._numbers, filled)
        return self.made_program
