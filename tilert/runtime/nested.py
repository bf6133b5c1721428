"""The body of a Patchwise as a program, which a worker runs whole within one of its tiles."""

from collections.abc import Iterator, Sequence

import numpy as np

from tilert.jit.isa import Isa
from tilert.ops.patchwise import Body
from tilert.region import Array
from tilert.runtime.driver import Control
from tilert.runtime.executor import Executor, TileFailure
from tilert.runtime.memory import private_bytes, typed
from tilert.runtime.ports import port_specs
from tilert.runtime.program import WorkerProgram, compiled_kernels
from tilert.runtime.worker_plan import worker_plan
from tilert.scheduler import cost
from tilert.scheduler.plan import ARENA, Plan


class NestedProgram(Body):
    def __init__(self, plan: Plan, keys: Sequence[bytes], isa: Isa | None) -> None:
        """`plan` has no workers and spills nothing. `keys` are those of its constants, in order."""
        self._ports, self._keys, steps = port_specs(plan), list(keys), worker_plan(plan)
        super().__init__(self._ports[-1])
        self._program = WorkerProgram(steps, compiled_kernels(steps, isa), {})
        self._tiles, self._sizes = plan.tiles, (plan.arena_bytes, plan.scratch_bytes, 0)
        seconds = sum(job.tiles * job.tile_seconds for stage in plan.stages for job in stage)
        self.flops = seconds * cost.NUMPY.dense_flops
        self.machine_dependence = plan.why_not_portable
        self.nbytes = plan.peak_bytes + sum(spec.nbytes for spec in self._ports)

    def run(self, constants: list[Array], patches: Iterator[tuple[Array, list[Array]]]) -> None:
        executor = Executor(self._program, {}, dict(zip(self._keys, constants, strict=True)))
        ports = [typed(private_bytes(spec.nbytes), spec) for spec in self._ports]
        executor.bind(ARENA, [*map(private_bytes, self._sizes), *ports])
        for out, inputs in patches:
            for port, cells in zip(ports, inputs, strict=False):
                port[...] = cells
            try:
                self._compute(executor)
            except TileFailure as failure:
                raise failure.__cause__ or failure from None
            out[...] = ports[-1]

    def _compute(self, executor: Executor) -> None:
        if executor.has_driver:
            control, done = np.zeros(Control.WORDS, np.int64), np.zeros(self._tiles, np.uint8)
            executor.attach(control, done)
            executor.drive(0)
        else:
            for tile in range(self._tiles):
                executor.compute(tile)
