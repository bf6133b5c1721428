"""Makes a model's constants in shared memory, once for all the plans that use them."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol, TypeAlias
from weakref import WeakValueDictionary

from tilert.forking import holding
from tilert.ops.base import TensorSpec
from tilert.region import Array
from tilert.runtime.memory import Extent, MemoryBlock, allocate, typed

Pause: TypeAlias = Callable[[], object]
"""A function that long work calls now and then. It may raise to end the work, as on a timeout."""


class Recipe(Protocol):
    """A constant that has not been made yet: its shape and type, and a way to compute it."""

    spec: TensorSpec

    def array(self) -> Array: ...


@dataclass
class _Stored:
    """A constant in shared memory. Holding this object keeps the constant's block mapped."""

    block: MemoryBlock
    extent: Extent


class ConstantStore:
    """Keeps one copy of each constant, under its key, for as long as some Program needs it."""

    def __init__(self) -> None:
        self._stored: WeakValueDictionary[bytes, _Stored] = WeakValueDictionary()
        self.reset()

    def reset(self) -> None:
        """Takes a new lock, as a forked child must, since the old one's holder is not in it."""
        self._making = threading.RLock()

    def get(self, recipes: Mapping[bytes, Recipe], pause: Pause) -> dict[bytes, _Stored]:
        """The constants for these keys. Those that the store lacks are made first.

        One thread at a time makes constants. While this one waits for its turn, it calls `pause`.
        """
        if len(found := self._found(recipes)) == len(recipes):
            return found
        with holding(self._making, pause):
            found = self._found(recipes)  # The other thread may have made some of them.
            missing = {key: recipe for key, recipe in recipes.items() if key not in found}
            return found | self._make(missing) if missing else found

    def _found(self, recipes: Mapping[bytes, Recipe]) -> dict[bytes, _Stored]:
        return {key: stored for key in recipes if (stored := self._stored.get(key))}

    def _make(self, recipes: Mapping[bytes, Recipe]) -> dict[bytes, _Stored]:
        """Computes the constants into one new block."""
        block, extents = allocate([recipe.spec.nbytes for recipe in recipes.values()])
        for recipe, extent in zip(recipes.values(), extents, strict=True):
            typed(block.data[extent.start : extent.stop], recipe.spec)[...] = recipe.array()
        block.seal()
        made = {key: _Stored(block, extent) for key, extent in zip(recipes, extents, strict=True)}
        self._stored.update(made)
        return made
