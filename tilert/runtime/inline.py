"""Runs Programs in the calling thread, with no workers, and on the caller's arrays where it can."""

from contextlib import nullcontext, suppress
from time import monotonic, perf_counter_ns
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tilert.ops.base import TensorSpec
from tilert.region import Array
from tilert.runtime import idling
from tilert.runtime.blas import ONE_BLAS_THREAD
from tilert.runtime.context import RunContext, TimedPlan, explain
from tilert.runtime.copies import copy_in, copy_out, nested_view, new_output
from tilert.runtime.driver import Control
from tilert.runtime.executor import Executor, TileFailure
from tilert.runtime.memory import private_bytes
from tilert.runtime.ports import (
    HUGE_BYTES,
    Inputs,
    Into,
    MemoryMap,
    check_room,
    grown,
    locate_ports,
)
from tilert.runtime.program import Executable, Program
from tilert.scheduler.plan import ARENA, FIRST_PORT, SPILL

_FINISHED = int(Control.FINISHED)


class InlineRunner:
    """Runs one Program after another, and keeps its memory between runs unless that is huge.

    One thread at a time may use it.
    """

    def __init__(self) -> None:
        self._memory = self._scratch = private_bytes(0)
        self._control = np.zeros(Control.WORDS, np.int64)
        self._executors: WeakKeyDictionary[Executable, Executor] = WeakKeyDictionary()
        self.idle_since = 0.0

    @property
    def nbytes(self) -> int:
        return self._memory.size + self._scratch.size

    def run(
        self, program: Program, inputs: Inputs, context: RunContext, into: Into = ()
    ) -> list[Any]:
        """Returns a new array for each output, or else what `into` has for it, filled."""
        plan, started = program.plan, perf_counter_ns()
        locations = locate_ports(plan, (*inputs, *into), False)
        layout = program.memory_map(locations)
        given = zip(into or [None] * len(plan.outputs), plan.outputs.items(), strict=True)
        outputs = [_new_output(*port) if output is None else output for output, port in given]
        ports: list[Any] = [*inputs, *outputs]
        executor = self._executor(program, layout)
        try:
            disk = self._memory
            if layout.disk_bytes:
                spill = context.spill_file_for(program, layout)
                disk = spill.data
                executor.bind(SPILL, [disk])
            if layout.in_memory or layout.on_disk:
                for port, copy in program.port_copies(layout, self._memory, disk).items():
                    ports[port] = copy
                    if port < len(inputs):
                        copy_in(inputs[port], copy)
            for port, place in plan.nested:
                copy_in(inputs[port], nested_view(place, ports[int(place.buffer) - FIRST_PORT]))
                ports[port] = self._memory
            self._memory[: plan.tiles] = 0
            executor.bind(FIRST_PORT, ports)
            executor.timings = None if context.timed_plans is None else []
            with ONE_BLAS_THREAD if program.executable.uses_numpy else nullcontext():
                self._compute(program, executor, context)
            for result, output in zip(ports[len(inputs) :], outputs, strict=True):
                if result is not output:
                    copy_out(result, output)
        except TileFailure as failure:
            raise explain(failure) from failure.__cause__
        finally:
            executor.unbind(SPILL)
            if self.nbytes >= HUGE_BYTES:
                self._reserve(0)
                self._scratch = self._memory
        if context.timed_plans is not None:
            timings, stopped = [executor.timings or []], perf_counter_ns()
            context.timed_plans.append(TimedPlan(program.whole_plan(), started, stopped, timings))
        return outputs

    def _compute(self, program: Program, executor: Executor, context: RunContext) -> None:
        """Computes every tile: through the driver if there is one, and else in order."""
        control = self._control

        def pause() -> None:
            context.remaining()
            context.report(program, control[_FINISHED])

        control.fill(0)
        if executor.has_driver:
            executor.drive(0, pause)
        else:
            for tile in range(program.plan.tiles):
                executor.compute(tile, pause)
                control[_FINISHED] += 1
        context.report(program, control[_FINISHED])

    def _executor(self, program: Program, layout: MemoryMap) -> Executor:
        """The program's Executor, bound to memory that is large enough for `layout`."""
        executable, scratch_bytes = program.executable, program.plan.scratch_bytes
        if self._scratch.size < scratch_bytes:
            self._executors.clear()
            self._scratch = private_bytes(scratch_bytes)
        if self._memory.size < layout.memory_bytes:
            self._reserve(grown(self._memory.size, layout.memory_bytes))
        if (executor := self._executors.get(executable)) is None:
            executor = Executor(executable.worker_program, executable.blocks)
            executor.bind(ARENA, [self._memory[layout.arena_start :], self._scratch])
            if executor.has_driver:
                executor.attach(self._control, self._memory)
            self._executors[executable] = executor
        executor.resize(program.numbers)
        return executor

    def _reserve(self, nbytes: int) -> None:
        """Replaces the memory, and drops the Executors, which point into the old one."""
        self._executors.clear()
        self._memory = private_bytes(0)  # The old memory is freed before the new is taken.
        self._memory = private_bytes(nbytes)


class InlineRunners:
    """The runners that all Sessions share, so that an idle Session holds no memory for runs.

    Threads that run at once each take one.
    """

    def __init__(self) -> None:
        self._idle: list[InlineRunner] = []
        """The one that was used last is the last."""
        self._timer = idling.IdleTimer(self.trim)

    def run(self, program: Program, inputs: Inputs, context: RunContext, into: Into) -> list[Any]:
        try:
            runner = self._idle.pop()
        except IndexError:
            runner = InlineRunner()
        try:
            return runner.run(program, inputs, context, into)
        finally:
            runner.idle_since = monotonic()
            self._idle.append(runner)
            if runner.nbytes >= idling.NOTICEABLE_BYTES:
                self._timer.start()

    def trim(self, unused_since: float) -> bool:
        """Frees the runners that no run has used since then. Returns whether any more are kept."""
        for runner in [x for x in self._idle.copy() if x.idle_since <= unused_since]:
            with suppress(ValueError):  # A run has just taken it.
                self._idle.remove(runner)
        return bool(self._idle)

    def clear(self) -> None:
        self._idle.clear()
        self._timer.stop()


RUNNERS = InlineRunners()


def _new_output(name: str, spec: TensorSpec) -> Array:
    check_room(name, spec)
    return new_output(name, spec)
