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
"""Called now and then during long work. It may raise, as when a timeout has passed."""


class Recipe(Protocol):
    """A constant that has not been made yet."""

    spec: TensorSpec

    def array(self) -> Array: ...


@dataclass
class _Stored:
    block: MemoryBlock
    extent: Extent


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
            found = self._found(recipes)  # The other thread may have made some of them.
            missing = {key: recipe for key, recipe in recipes.items() if key not in found}
            return found | self._make(missing) if missing else found

    def _found(self, recipes: Mapping[bytes, Recipe]) -> dict[bytes, _Stored]:
        return {key: stored for key in recipes if (stored := self._stored.get(key))}

    def _make(self, recipes: Mapping[bytes, Recipe]) -> dict[bytes, _Stored]:
        block, extents = allocate([recipe.spec.nbytes for recipe in recipes.values()])
        for recipe, extent in zip(recipes.values(), extents, strict=True):
            typed(block.data[extent.start : extent.stop], recipe.spec)[...] = recipe.array()
        block.seal()
        made = {key: _Stored(block, extent) for key, extent in zip(recipes, extents, strict=True)}
        self._stored.update(made)
        return made
