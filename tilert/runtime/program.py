"""A Plan with all that running it takes: machine code, and constants in shared memory."""

import pickle
import threading
from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import accumulate, count
from typing import NamedTuple, Protocol, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from tilert.forking import cached_property, holding
from tilert.jit.compiler import Code, compile_kernel
from tilert.jit.isa import Isa
from tilert.jit.kernel import Kernel
from tilert.ops.base import TensorSpec
from tilert.region import Array, round_up
from tilert.runtime.driver import Driver, Invoke
from tilert.runtime.memory import MemoryBlock
from tilert.runtime.ports import Access, MemoryMap, map_memory
from tilert.scheduler.plan import ALIGNMENT, Job, Plan

SHARED_TABLE_BYTES = 4096

Pause: TypeAlias = Callable[[], object]
"""Called now and then during long work. It may raise, as when a timeout has passed."""

_numbers = count()


class Recipe(Protocol):
    """A constant that has not been made yet."""

    spec: TensorSpec

    def array(self) -> Array: ...


class Extent(NamedTuple):
    """Some bytes of a MemoryBlock."""

    block: str
    start: int
    stop: int

    def within(self, blocks: Mapping[str, MemoryBlock]) -> Array:
        return blocks[self.block].data[self.start : self.stop]


class WorkerProgram(NamedTuple):
    """What a worker is sent, once."""

    plan: Plan
    code: dict[Kernel, Code]
    """Without a Driver in it, nothing native runs, and tiles are dealt out in fixed shares."""
    constants: dict[bytes, Extent]


class _Stored:
    def __init__(self, block: MemoryBlock, start: int, stop: int) -> None:
        self.block, self.extent = block, Extent(block.name, start, stop)


class ConstantStore:
    """One copy of each constant, for as long as some Program needs it."""

    def __init__(self) -> None:
        self._stored: WeakValueDictionary[bytes, _Stored] = WeakValueDictionary()
        self.reset()

    def reset(self) -> None:
        """Frees the lock, as a forked child must: the thread that held it is not there."""
        self._making = threading.RLock()

    def get(self, recipes: Mapping[bytes, Recipe], pause: Pause) -> dict[bytes, _Stored]:
        """Makes those that are missing. `pause` is called while another thread is making some."""
        if len(found := self._found(recipes)) == len(recipes):
            return found
        with holding(self._making, pause):
            return self._complete(recipes)

    def _found(self, recipes: Mapping[bytes, Recipe]) -> dict[bytes, _Stored]:
        return {key: stored for key in recipes if (stored := self._stored.get(key))}

    def _complete(self, recipes: Mapping[bytes, Recipe]) -> dict[bytes, _Stored]:
        found = self._found(recipes)
        if missing := {key: recipe for key, recipe in recipes.items() if key not in found}:
            bounds = pack([recipe.spec.nbytes for recipe in missing.values()])
            block, made = MemoryBlock.in_memory(bounds[-1][1]), {}
            for (key, recipe), (start, stop) in zip(missing.items(), bounds, strict=True):
                typed(block.data[start:stop], recipe.spec)[...] = recipe.array()
                made[key] = _Stored(block, start, stop)
            block.seal()
            self._stored.update(made)
            found |= made
        return found


class Program:
    def __init__(
        self,
        plan: Plan,
        recipes: Mapping[bytes, Recipe],
        store: ConstantStore,
        isa: Isa | None,
        pause: Pause = lambda: None,
    ) -> None:
        """`isa` is None only where nothing can be compiled; NumPy kernels use the driver too.

        `pause` is called between kernels and while waiting for another thread, and may raise.
        """
        self.number = next(_numbers)
        self.plan = plan
        code: dict[Kernel, Code] = {}
        if isa:
            launches = (call.launch.kernel for call in plan.calls() if call.launch)
            for kernel in {Driver(), Invoke(), *launches}:
                code[kernel] = compile_kernel(kernel, isa, pause)
        self._constants = store.get(recipes, pause)
        self.blocks = {stored.block.name: stored.block for stored in self._constants.values()}
        self.worker_program = WorkerProgram(
            plan, code, {key: stored.extent for key, stored in self._constants.items()}
        )
        self.port_specs = (*plan.inputs.values(), *plan.outputs.values())
        self.uses_numpy = not all(call.launch for call in plan.calls())
        self._pickled: PickledProgram | None = None
        self._memory_maps: dict[tuple[Access, ...], MemoryMap] = {}

    def memory_map(self, kinds: tuple[Access, ...]) -> MemoryMap:
        if (found := self._memory_maps.get(kinds)) is None:
            found = self._memory_maps[kinds] = map_memory(self.plan, kinds)
        return found

    def work_done(self, tiles: int) -> tuple[int, int]:
        """The estimated microseconds of the first `tiles`, and of all."""
        firsts, jobs, before = self._work
        if not jobs:
            return 0, 0
        number = bisect_right(firsts, tiles) - 1
        within = min(tiles - firsts[number], jobs[number].tiles)
        return before[number] + within * jobs[number].tile_microseconds, before[-1]

    @cached_property
    def _work(self) -> tuple[list[int], list[Job], list[int]]:
        """Each job's first tile, the job, and the microseconds of all jobs before it."""
        numbered = list(self.plan.numbered())
        jobs = [job for job, _, _ in numbered]
        before = accumulate((job.tiles * job.tile_microseconds for job in jobs), initial=0)
        return [first for _, first, _ in numbered], jobs, list(before)

    def pickled(self) -> "PickledProgram":
        """The image for workers. Its large tables go into a block, which joins `blocks`."""
        if self._pickled is None:
            tables: list[memoryview] = []

            def stays_inside(table: pickle.PickleBuffer) -> bool:
                if is_large := table.raw().nbytes >= SHARED_TABLE_BYTES:
                    tables.append(table.raw())
                return not is_large

            pickled = pickle.dumps(
                self.worker_program._replace(plan=replace(self.plan, views=())),
                5,
                buffer_callback=stays_inside,
            )
            extents = []
            if bounds := pack([table.nbytes for table in tables]):
                block = MemoryBlock.in_memory(bounds[-1][1])
                self.blocks[block.name] = block
                for table, (start, stop) in zip(tables, bounds, strict=True):
                    block.data[start:stop] = np.frombuffer(table, np.uint8)
                    extents.append(Extent(block.name, start, stop))
                block.seal()
            self._pickled = PickledProgram(pickled, extents)
        return self._pickled


class PickledProgram(NamedTuple):
    pickled: bytes
    tables: list[Extent]

    def unpack(self, blocks: Mapping[str, MemoryBlock]) -> WorkerProgram:
        worker_program: WorkerProgram = pickle.loads(
            self.pickled, buffers=[x.within(blocks) for x in self.tables]
        )
        return worker_program


def pack(sizes: list[int], alignment: int = ALIGNMENT) -> tuple[tuple[int, int], ...]:
    """The bounds of aligned stretches, one after another."""
    starts = accumulate((round_up(size, alignment) for size in sizes), initial=0)
    return tuple((start, start + size) for start, size in zip(starts, sizes, strict=False))


def typed(data: Array, spec: TensorSpec) -> Array:
    """Bytes as a dense tensor."""
    return data.view(spec.dtype).reshape(spec.shape)
