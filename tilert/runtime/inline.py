"""Runs Programs in the calling thread, on the caller's own arrays."""

from collections.abc import Sequence
from contextlib import nullcontext
from time import perf_counter_ns
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tilert.errors import MemoryLimitError
from tilert.ops.base import TensorSpec
from tilert.region import Array
from tilert.runtime.blas import ONE_BLAS_THREAD
from tilert.runtime.context import RunContext, TimedPlan, explain
from tilert.runtime.driver import Control
from tilert.runtime.executor import Executor, TileFailure
from tilert.runtime.memory import MemoryBlock, private_bytes
from tilert.runtime.ports import (
    HUGE_BYTES,
    Access,
    Input,
    Output,
    check_room,
    copy_in,
    copy_out,
    is_dense,
)
from tilert.runtime.program import Program, typed
from tilert.scheduler.plan import ARENA, FIRST_PORT, SPILL, show_bytes

_FINISHED = int(Control.FINISHED)


class InlineRunner:
    """Keeps memory between runs. One thread at a time may use it."""

    def __init__(self) -> None:
        self._memory = private_bytes(0)
        self._control = np.zeros(Control.WORDS, np.int64)
        self._executors: WeakKeyDictionary[Program, Executor] = WeakKeyDictionary()

    def run(
        self,
        program: Program,
        inputs: Sequence[Input],
        context: RunContext,
        into: Sequence[Output | None] = (),
    ) -> list[Any]:
        plan, started = program.plan, perf_counter_ns()
        given = zip(into or [None] * len(plan.outputs), plan.outputs.items(), strict=True)
        outputs = [_fresh(*port) if output is None else output for output, port in given]
        ports: list[Any] = [*inputs, *outputs]
        dense = map(is_dense, ports, program.port_specs)
        layout = program.memory_map(tuple([Access.DIRECT if x else Access.COPIED for x in dense]))
        executor = self._executor(program, layout.memory_bytes)
        try:
            disk = self._memory[:0]
            if layout.disk_bytes:
                spill = MemoryBlock.on_disk(layout.disk_bytes, context.spill_folder())
                disk = spill.data
                executor.bind(SPILL, [disk])
            for port, stretch in enumerate(layout.ports):
                if stretch:
                    data = (disk if stretch.on_disk else self._memory)[stretch.start : stretch.stop]
                    ports[port] = typed(data, program.port_specs[port])
                    if port < len(inputs):
                        copy_in(inputs[port], ports[port])
            executor.bind(FIRST_PORT, ports)
            executor.timings = None if context.timed_plans is None else []
            with ONE_BLAS_THREAD if program.uses_numpy else nullcontext():
                self._compute(program, executor, context)
            for result, output in zip(ports[len(inputs) :], outputs, strict=True):
                if result is not output:
                    copy_out(result, output)
        except TileFailure as failure:
            raise explain(failure) from failure.__cause__
        finally:
            executor.unbind(SPILL)
            if self._memory.size >= HUGE_BYTES:
                self._reserve(0)
        if context.timed_plans is not None:
            lanes = [executor.timings or []]
            context.timed_plans.append(TimedPlan(plan, started, perf_counter_ns(), lanes))
        return outputs

    def _compute(self, program: Program, executor: Executor, context: RunContext) -> None:
        control = self._control

        def pause() -> None:
            context.remaining()
            context.report(program, control[_FINISHED])

        control.fill(0)
        self._memory[: program.plan.tiles] = 0  # the done bytes
        if executor.has_driver:
            executor.drive(0, pause)
        else:
            for tile in range(program.plan.tiles):
                executor.compute(tile, pause)
                control[_FINISHED] += 1
        context.report(program, control[_FINISHED])

    def _executor(self, program: Program, nbytes: int) -> Executor:
        """Scratch lies at the end of memory, where it stays however the ports are arranged."""
        if self._memory.size < nbytes + program.plan.scratch_bytes:
            self._reserve(nbytes + program.plan.scratch_bytes)
        if (executor := self._executors.get(program)) is None:
            executor = self._executors[program] = Executor(program.worker_program, program.blocks)
            done, arena, *_ = program.memory_map((Access.DIRECT,) * len(program.port_specs))
            scratch = self._memory[self._memory.size - program.plan.scratch_bytes :]
            executor.bind(ARENA, [self._memory[arena.start : arena.stop], scratch])
            if executor.has_driver:
                executor.attach(self._control, self._memory[done.start : done.stop])
        return executor

    def _reserve(self, nbytes: int) -> None:
        self._executors.clear()
        self._memory = private_bytes(0)  # free the old first
        self._memory = private_bytes(nbytes)


def _fresh(name: str, spec: TensorSpec) -> Array:
    check_room(name, spec)
    try:
        return np.empty(*spec)
    except MemoryError:
        raise MemoryLimitError(
            f'cannot get {show_bytes(spec.nbytes)} for output "{name}"'
        ) from None
