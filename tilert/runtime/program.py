"""A Plan with all that it needs in order to run: machine code, and constants in shared memory."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import count
from typing import Any, NamedTuple, cast

import numpy as np

from tilert.forking import cached_property
from tilert.jit.compiler import Code, KernelFunction, address_of, compiling
from tilert.jit.isa import Isa
from tilert.jit.kernel import Kernel
from tilert.kernels.native.streaming import StreamingCopyKernel
from tilert.region import Array
from tilert.runtime.constants import ConstantStore, Pause, Recipe
from tilert.runtime.driver import Driver, Invoke
from tilert.runtime.memory import Extent, MemoryBlock, allocate
from tilert.runtime.ports import Access, Location, MemoryMap, map_memory, port_specs
from tilert.runtime.worker_plan import WorkerPlan, worker_plan
from tilert.scheduler.plan import SPILL, Plan, show_bytes

SHARED_TABLE_BYTES = 4096
"""The size from which one of a plan's tables goes to workers in shared memory, of which they all
map one copy, rather than inside the pickle."""

_numbers = count()


class WorkerProgram(NamedTuple):
    """The part of an Executable that an Executor needs. Each worker is sent it once."""

    plan: WorkerPlan
    code: dict[Kernel, Code]
    """The machine code of each kernel. It is empty if nothing can be compiled, and the tiles are
    then dealt out to workers in fixed shares."""
    constants: dict[bytes, Extent]
    """Where each constant lies, by its key."""


def compiled_kernels(plan: WorkerPlan, isa: Isa | None) -> dict[Kernel, Code]:
    """The code of a plan's kernels and of the driver. There is none without an instruction set."""
    with _compiling_kernels(plan, isa, lambda: None) as code:
        return code


def _compiling_kernels(
    plan: WorkerPlan, isa: Isa | None, pause: Pause
) -> AbstractContextManager[dict[Kernel, Code]]:
    own = (x for x in plan.records.targets if isinstance(x, Kernel))
    # The short ones come last, so that the threads finish together.
    kernels = *own, Driver(), Invoke(), StreamingCopyKernel()
    return compiling(kernels, isa, pause) if isa else nullcontext({})


class Executable:
    """The code and constants of a plan, for all the shapes that it serves. It keeps them alive."""

    def __init__(
        self,
        plan: WorkerPlan,
        recipes: Mapping[bytes, Recipe],
        store: ConstantStore,
        isa: Isa | None,
        pause: Pause = lambda: None,
    ) -> None:
        """Compiles the plan's kernels, and meanwhile makes the constants that `store` lacks.

        `isa` is None only where nothing can be compiled, since a plan of NumPy kernels uses the
        native driver too. `pause` is called between kernels, between constants and while
        waiting for another thread, and may raise.
        """
        self.number = next(_numbers)
        """What messages to workers call it."""
        fixed = {key: recipe for key, recipe in recipes.items() if key not in plan.size_tensors}
        with _compiling_kernels(plan, isa, pause) as code:
            self._constants = store.get(fixed, pause)
        self.blocks = {stored.block.name: stored.block for stored in self._constants.values()}
        """The blocks that a worker must map in order to load it, by name."""
        extents = {key: stored.extent for key, stored in self._constants.items()}
        self.worker_program = WorkerProgram(plan, code, extents)
        self.has_driver = bool(code)
        self.uses_numpy = any(call and not call.launch for job in plan.calls for call in job)
        self.has_custom_op = any(call and call.op.untrusted for job in plan.calls for call in job)
        self.seconds = sum(x.tiles * x.tile_seconds for x, *_ in plan.jobs)
        """The estimated work, on one core."""

    @cached_property
    def streaming_copy(self) -> Callable[[Any, int], object] | None:
        """A StreamingCopyKernel for the caller's use, unless nothing can be compiled."""
        code = self.worker_program.code.get(StreamingCopyKernel())
        return code and KernelFunction(address_of(code))

    def work_done(self, tiles: int) -> tuple[int, int]:
        """The estimated microseconds of work in the first `tiles` tiles, and in the whole plan."""
        counts, microseconds = self._work_so_far
        return round(np.interp(tiles, counts, microseconds)), int(microseconds[-1])

    @cached_property
    def _work_so_far(self) -> Array:
        """The tiles (row 0) and their estimated microseconds (row 1) up to each job, and in all."""
        jobs = [(x.tiles, x.tiles * x.tile_microseconds) for x, *_ in self.worker_program.plan.jobs]
        return np.cumsum([(0, 0), *jobs], 0, np.float64).T.copy()

    @cached_property
    def pickled(self) -> "PickledProgram":
        """As it is sent to workers. Its large tables go into a new one of `blocks`."""
        tables: list[memoryview] = []

        def stays_inside(table: pickle.PickleBuffer) -> bool:
            if is_large := table.raw().nbytes >= SHARED_TABLE_BYTES:
                tables.append(table.raw())
            return not is_large

        pickled = pickle.dumps(self.worker_program, 5, buffer_callback=stays_inside)
        if not tables:
            return PickledProgram(pickled, [])
        block, extents = allocate([table.nbytes for table in tables])
        self.blocks[block.name] = block
        for table, extent in zip(tables, extents, strict=True):
            extent.within(self.blocks)[:] = np.frombuffer(table, np.uint8)
        block.seal()
        return PickledProgram(pickled, extents)


class Program:
    """An Executable at one shape, ready to run in this process or in workers."""

    def __init__(
        self,
        executable: Executable,
        plan: Plan,
        numbers: Array | None = None,
        filled: Callable[[], Plan] | None = None,
    ) -> None:
        """A flexible plan gives its outline as `plan`, the shape's `numbers`, and `filled`."""
        self.executable, self.plan = executable, plan
        self.numbers = b"" if numbers is None else numbers.tobytes()
        self.whole_plan = filled or (lambda: plan)
        """Gives the plan with the boxes and places of this shape."""
        self.port_specs = port_specs(plan)
        self._memory_maps: dict[tuple[Access, ...], MemoryMap] = {}

    @classmethod
    def of(
        cls, plan: Plan, recipes: Mapping[bytes, Recipe], store: ConstantStore, isa: Isa | None
    ) -> "Program":
        """The program for a plan of one shape."""
        return cls(Executable(worker_plan(plan), recipes, store, isa), plan)

    def memory_map(self, locations: Sequence[Location]) -> MemoryMap:
        """The layout of a run whose ports have these locations. Each layout is made only once."""
        accesses = tuple([location.access for location in locations])
        if (found := self._memory_maps.get(accesses)) is None:
            found = self._memory_maps[accesses] = map_memory(self.plan, accesses)
        return found

    def port_copies(self, layout: MemoryMap, memory: Array, disk: Array) -> dict[int, Array]:
        """The tensor in `memory` or on `disk` that stands in for each copied port, by number."""
        specs = self.port_specs
        return {
            port: np.ndarray(*specs[port], data, start)
            for data, starts in ((memory, layout.in_memory), (disk, layout.on_disk))
            for port, start in starts.items()
        }

    def largest_on_disk(self, layout: MemoryMap) -> str:
        """A sentence that names the largest tensor in a run's temporary file."""
        names = [f'input "{x}"' for x in self.plan.inputs]
        names += [f'output "{x}"' for x in self.plan.outputs]
        tensors = [
            (self.port_specs[port].nbytes, f"a copy of {names[port]}") for port in layout.on_disk
        ]
        for label, _, _, (out, *_), *_ in self.plan.calls():
            if out.buffer == SPILL:
                what = f'tensor "{label.tensor}"' if label.tensor else "an output"
                tensors.append((out.spec.nbytes, f"on the way to {what}, in {label}"))
        nbytes, what = max(tensors, key=lambda tensor: tensor[0])
        return f"The largest part, {show_bytes(nbytes)}, is {what}."


class PickledProgram(NamedTuple):
    """A WorkerProgram on its way to a worker: a pickle, and the tables that were left out of it."""

    pickled: bytes
    tables: list[Extent]

    def unpack(self, blocks: Mapping[str, MemoryBlock]) -> WorkerProgram:
        """The WorkerProgram, whose large tables are views of `blocks`."""
        tables = [extent.within(blocks) for extent in self.tables]
        return cast(WorkerProgram, pickle.loads(self.pickled, buffers=tables))
