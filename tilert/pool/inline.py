"""Runs Programs in the calling thread, on the caller's own arrays."""

from collections.abc import Sequence
from time import perf_counter_ns
from weakref import WeakKeyDictionary

import numpy as np

from tilert.kernels.native.driver import Control
from tilert.pool.executor import Executor, TileFailure
from tilert.pool.memory import private_bytes
from tilert.pool.program import Program, pack
from tilert.pool.watch import Observation, Watch, explain
from tilert.region import Array
from tilert.scheduler.plan import ARENA, FIRST_PORT


class Inline:
    """Keeps memory between runs. One thread at a time may use it."""

    def __init__(self) -> None:
        self._memory = private_bytes(0)
        self._control = np.zeros(Control.WORDS, np.int64)
        self._executors: WeakKeyDictionary[Program, Executor] = WeakKeyDictionary()

    def run(self, program: Program, inputs: Sequence[Array], watch: Watch) -> list[Array]:
        plan, started = program.plan, perf_counter_ns()
        executor = self._executors.get(program) or self._prepare(program)
        outputs = [np.empty(shape, dtype) for shape, dtype in plan.outputs.values()]
        executor.bind(FIRST_PORT, [*map(_dense, inputs), *outputs])
        executor.timings = None if watch.observations is None else []
        try:
            if executor.has_driver:
                self._control[Control.CLAIM] = self._control[Control.FINISHED] = 0
                executor.drive(0, watch.remaining)
            else:
                for tile in range(plan.tiles):
                    watch.remaining()
                    executor.compute(tile)
        except TileFailure as failure:
            raise explain(failure) from failure.__cause__
        finally:
            executor.unbind(FIRST_PORT)
        if watch.observations is not None:
            lanes = [executor.timings or []]
            watch.observations.append(Observation(plan, started, perf_counter_ns(), lanes))
        return outputs

    def _prepare(self, program: Program) -> Executor:
        plan = program.plan
        bounds = pack([plan.arena_bytes, plan.scratch_bytes, plan.tiles])
        if self._memory.size < bounds[-1][1]:
            self._executors.clear()
            self._memory = private_bytes(bounds[-1][1])
        *buffers, done = (self._memory[start:stop] for start, stop in bounds)
        executor = self._executors[program] = Executor(program.image, program.blocks)
        executor.bind(ARENA, buffers)
        if executor.has_driver:
            executor.attach(self._control, done)
        return executor


def _dense(array: Array) -> Array:
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()
