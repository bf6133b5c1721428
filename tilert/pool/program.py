"""A Plan with all that running it takes: machine code, and constants in shared memory."""

import pickle
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate, count
from typing import NamedTuple, Protocol
from weakref import WeakValueDictionary

import numpy as np

from tilert.kernels.native.compiler import Code, compile_kernel
from tilert.kernels.native.driver import Driver, Invoke
from tilert.kernels.native.isa import Isa
from tilert.kernels.native.kernel import Kernel
from tilert.ops.base import TensorSpec
from tilert.pool.memory import Block
from tilert.pool.ports import Arrangement, Kind, arrange
from tilert.region import Array, round_up
from tilert.scheduler.plan import ALIGNMENT, Plan

SHARED_TABLE_BYTES = 4096

_numbers = count()


class Recipe(Protocol):
    """A constant that has not been made yet."""

    spec: TensorSpec

    def array(self) -> Array: ...


class Extent(NamedTuple):
    """Some bytes of a Block."""

    block: str
    start: int
    stop: int

    def within(self, blocks: Mapping[str, Block]) -> Array:
        return blocks[self.block].data[self.start : self.stop]


class Image(NamedTuple):
    """What a worker is sent, once."""

    plan: Plan
    code: dict[Kernel, Code]
    """Without a Driver in it, nothing native runs, and tiles are dealt out in fixed shares."""
    constants: dict[bytes, Extent]


class _Stored:
    def __init__(self, block: Block, start: int, stop: int) -> None:
        self.block, self.extent = block, Extent(block.name, start, stop)


class ConstantStore:
    """One copy of each constant, for as long as some Program needs it."""

    def __init__(self) -> None:
        self._stored: WeakValueDictionary[bytes, _Stored] = WeakValueDictionary()

    def get(self, recipes: Mapping[bytes, Recipe]) -> dict[bytes, _Stored]:
        found = {key: stored for key in recipes if (stored := self._stored.get(key))}
        if missing := {key: recipe for key, recipe in recipes.items() if key not in found}:
            bounds = pack([recipe.spec.nbytes for recipe in missing.values()])
            block = Block.in_memory(bounds[-1][1])
            for (key, recipe), (start, stop) in zip(missing.items(), bounds, strict=True):
                typed(block.data[start:stop], recipe.spec)[...] = recipe.array()
                found[key] = self._stored[key] = _Stored(block, start, stop)
        return found


class Program:
    def __init__(
        self, plan: Plan, recipes: Mapping[bytes, Recipe], store: ConstantStore, isa: Isa | None
    ) -> None:
        """`isa` is None only where nothing can be compiled; NumPy kernels use the driver too."""
        self.number = next(_numbers)
        self.plan = plan
        self._constants = store.get(recipes)
        self.blocks = {stored.block.name: stored.block for stored in self._constants.values()}
        kernels = {
            Driver(),
            Invoke(),
            *(call.launch.kernel for call in plan.calls() if call.launch),
        }
        self.image = Image(
            plan,
            {kernel: compile_kernel(kernel, isa) for kernel in kernels} if isa else {},
            {key: stored.extent for key, stored in self._constants.items()},
        )
        self.port_specs = (*plan.inputs.values(), *plan.outputs.values())
        self.uses_numpy = not all(call.launch for call in plan.calls())
        self._shipped: Shipped | None = None
        self._arrangements: dict[tuple[Kind, ...], Arrangement] = {}

    def arrangement(self, kinds: tuple[Kind, ...]) -> Arrangement:
        if (found := self._arrangements.get(kinds)) is None:
            found = self._arrangements[kinds] = arrange(self.plan, kinds)
        return found

    def work_done(self, tiles: int) -> tuple[int, int]:
        """The estimated microseconds of the first `tiles`, and of all."""
        done = total = 0
        for job, first, _ in self.plan.numbered():
            done += min(max(tiles - first, 0), job.tiles) * job.tile_microseconds
            total += job.tiles * job.tile_microseconds
        return done, total

    def shipped(self) -> "Shipped":
        """The image for workers. Its large tables go into a block, which joins `blocks`."""
        if self._shipped is None:
            tables: list[memoryview] = []

            def stays_inside(table: pickle.PickleBuffer) -> bool:
                if is_large := table.raw().nbytes >= SHARED_TABLE_BYTES:
                    tables.append(table.raw())
                return not is_large

            pickled = pickle.dumps(
                self.image._replace(plan=replace(self.plan, views=())),
                5,
                buffer_callback=stays_inside,
            )
            extents = []
            if bounds := pack([table.nbytes for table in tables]):
                block = Block.in_memory(bounds[-1][1])
                self.blocks[block.name] = block
                for table, (start, stop) in zip(tables, bounds, strict=True):
                    block.data[start:stop] = np.frombuffer(table, np.uint8)
                    extents.append(Extent(block.name, start, stop))
            self._shipped = Shipped(pickled, extents)
        return self._shipped


class Shipped(NamedTuple):
    pickled: bytes
    tables: list[Extent]

    def unpack(self, blocks: Mapping[str, Block]) -> Image:
        image: Image = pickle.loads(self.pickled, buffers=[x.within(blocks) for x in self.tables])
        return image


def pack(sizes: list[int]) -> tuple[tuple[int, int], ...]:
    """The bounds of aligned stretches, one after another."""
    starts = accumulate((round_up(size, ALIGNMENT) for size in sizes), initial=0)
    return tuple((start, start + size) for start, size in zip(starts, sizes, strict=False))


def typed(data: Array, spec: TensorSpec) -> Array:
    """Bytes as a dense tensor."""
    return data.view(spec.dtype).reshape(spec.shape)
