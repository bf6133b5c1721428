"""Makes a model's constants in shared memory, once for all the plans that use them."""

import threading
from collections.abc import Callable, Mapping
from typing import Protocol, TypeAlias
from weakref import WeakValueDictionary

from tilert.forking import holding
from tilert.ops.base import TensorSpec
from tilert.region import Array
from tilert.runtime.memory import allocate, typed
from tilert.runtime.twins import TWINS, Stored

Pause: TypeAlias = Callable[[], object]
"""A function that long work calls now and then. It may raise to end the work, as on a timeout."""


class Recipe(Protocol):
    """A constant that has not been made yet: its shape and type, and a way to compute it."""

    spec: TensorSpec

    def write(self, out: Array) -> None: ...


class ConstantStore:
    """Keeps one copy of each constant, under its key, for as long as some Program needs it."""

    def __init__(self) -> None:
        self._stored: WeakValueDictionary[bytes, Stored] = WeakValueDictionary()
        self._unclaimed: list[Stored] = []
        """Keeps what an interrupted `get` had made, so that the next one goes on from there."""
        self.reset()

    def reset(self) -> None:
        """Takes a new lock, as a forked child must, since the old one's holder is not in it."""
        self._making = threading.RLock()

    def get(self, recipes: Mapping[bytes, Recipe], pause: Pause) -> dict[bytes, Stored]:
        """The constants for these keys. Those that the store lacks are made first.

        One thread at a time makes constants. This one calls `pause` while it waits for its turn,
        and between constants.
        """
        if len(found := self._found(recipes)) == len(recipes):
            return found
        with holding(self._making, pause):
            found = self._found(recipes)  # The other thread may have made some of them.
            missing = {key: recipe for key, recipe in recipes.items() if key not in found}
            made = self._make(missing, pause) if missing else {}
            self._unclaimed.clear()
            return found | made

    def _found(self, recipes: Mapping[bytes, Recipe]) -> dict[bytes, Stored]:
        return {key: stored for key in recipes if (stored := self._stored.get(key))}

    def _make(self, recipes: Mapping[bytes, Recipe], pause: Pause) -> dict[bytes, Stored]:
        """Computes the constants into one new block, and keeps those that have no twin elsewhere.

        The block's pages are taken as they are written, and a recipe's sources are in memory while
        it is followed. So the largest goes first, when the block is still empty.
        """
        keys = sorted(recipes, key=lambda key: -recipes[key].spec.nbytes)
        block, extents = allocate([recipes[key].spec.nbytes for key in keys])
        made: dict[bytes, Stored] = {}
        try:
            for key, extent in zip(keys, extents, strict=True):
                if made:
                    pause()
                block.populate(extent.start, extent.stop)
                recipes[key].write(typed(block.data[extent.start : extent.stop], recipes[key].spec))
                made[key] = Stored(block, extent)
            made = TWINS.merged(made)
            for key, extent in zip(keys, extents, strict=True):
                if made[key].block is not block:
                    block.discard(extent.start, extent.stop)
        finally:
            block.seal()
            self._unclaimed += made.values()
            self._stored.update(made)
        return made
