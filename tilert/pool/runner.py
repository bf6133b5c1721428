"""Runs one Program after another in the workers that it is lent."""

from time import monotonic, perf_counter_ns
from typing import Any

from tilert.pool.claims import Claims
from tilert.pool.copier import Copier
from tilert.pool.dispatch import Dispatch
from tilert.pool.group import WorkerGroup
from tilert.pool.shared_arena import SharedArena
from tilert.pool.uploads import Uploads
from tilert.runtime.context import RunContext, TimedPlan
from tilert.runtime.ports import Inputs, Into
from tilert.runtime.program import Program


class WorkerRunner:
    """All that a run in workers has to itself: its group of workers, its arena and its claim word.

    One thread at a time may use it. Between runs it has no workers, and keeps its memory.
    """

    def __init__(self) -> None:
        self.group = WorkerGroup()
        self._uploads = Uploads(self.group)
        self.arena = SharedArena(self._uploads)
        self._claims: Claims | None = None
        self._copier = Copier()
        self.idle_since = monotonic()

    def run(
        self, program: Program, inputs: Inputs, context: RunContext, into: Into, workers: int
    ) -> list[Any]:
        """Returns a new array for each output, or else what `into` has for it, filled."""
        while (outputs := self._attempt(program, inputs, context, into, workers)) is None:
            pass
        return outputs

    def close(self) -> None:
        """Frees its memory and its threads."""
        self._copier.stop()
        self._claims = None
        self.arena.clear()

    def _attempt(
        self, program: Program, inputs: Inputs, context: RunContext, into: Into, workers: int
    ) -> list[Any] | None:
        """Does one run. Returns None if it must be repeated, since a death spoiled its timings."""
        started, group = perf_counter_ns(), self.group
        claims = self._claims = self._claims or Claims()
        transfer = self.arena.transfer(program, inputs, into, context)
        try:
            transfer.copy_in(inputs, into, self._copier, workers)
            dispatch = Dispatch(group, workers, self._uploads, claims, program, transfer, context)
            dispatch.complete()
            outputs = transfer.copy_out(into, self._copier, workers)
            if context.timed_plans is not None:
                stopped, parked = perf_counter_ns(), group.park(context)
                if dispatch.recovered or parked.deaths:
                    return None
                timings = [parked.timings[worker] for worker in group.workers]
                context.timed_plans.append(
                    TimedPlan(program.whole_plan(), started, stopped, timings)
                )
            return outputs
        finally:
            self.arena.release(program, transfer)
