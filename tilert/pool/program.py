"""A Plan with all that running it takes: machine code, and constants in shared memory."""

import pickle
from collections.abc import Mapping
from functools import cached_property
from itertools import accumulate, count
from typing import NamedTuple, Protocol
from weakref import WeakValueDictionary

from tilert.kernels.native.compiler import Code, compile_kernel
from tilert.kernels.native.driver import Driver, Invoke
from tilert.kernels.native.isa import Isa
from tilert.kernels.native.kernel import Kernel
from tilert.ops.base import TensorSpec
from tilert.pool.memory import Block
from tilert.region import Array, round_up
from tilert.scheduler.plan import ALIGNMENT, Plan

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
    staging: tuple[tuple[int, int], ...]
    """Where the done bytes, the arena, the inputs and the outputs lie in the pool's block."""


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
            block = Block(bounds[-1][1])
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
        ports = [spec.nbytes for spec in (*plan.inputs.values(), *plan.outputs.values())]
        self.image = Image(
            plan,
            {kernel: compile_kernel(kernel, isa) for kernel in kernels} if isa else {},
            {key: stored.extent for key, stored in self._constants.items()},
            pack([plan.tiles, plan.arena_bytes, *ports]),
        )

    @cached_property
    def pickled(self) -> bytes:
        return pickle.dumps(self.image, pickle.HIGHEST_PROTOCOL)


def pack(sizes: list[int]) -> tuple[tuple[int, int], ...]:
    """The bounds of aligned stretches, one after another."""
    starts = accumulate((round_up(size, ALIGNMENT) for size in sizes), initial=0)
    return tuple((start, start + size) for start, size in zip(starts, sizes, strict=False))


def typed(data: Array, spec: TensorSpec) -> Array:
    """Bytes as a dense tensor."""
    return data.view(spec.dtype).reshape(spec.shape)
