"""Deduplicates constants, so that the process holds once what several Sessions have made.

A twin is an older constant with the very same bytes. So it does not matter how each Session came by
its model, nor whether the models are the same: a decoder's variants for its first and later steps
share too.
"""

import threading
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np

from tilert import forking
from tilert.region import Array
from tilert.runtime.memory import Extent, MemoryBlock

SAMPLED_BYTES = 1024
"""A constant is looked up by its size and by about this many of its bytes, evenly spread."""
COMPARED_BYTES = 1 << 20
"""How many bytes are compared at a time, which bounds NumPy's temporary array."""


@dataclass(eq=False)
class Stored:
    """A constant in shared memory. Holding this object keeps the constant's block mapped."""

    block: MemoryBlock
    extent: Extent

    @property
    def data(self) -> Array:
        return self.block.data[self.extent.start : self.extent.stop]


class Twins:
    """The constants that any Session holds, by a sample of their bytes."""

    def __init__(self) -> None:
        self._known: WeakValueDictionary[Hashable, Stored] = WeakValueDictionary()
        self.reset()

    def reset(self) -> None:
        """Takes a new lock, as a forked child must."""
        self._lock = threading.Lock()

    def merged(self, made: Mapping[bytes, Stored]) -> dict[bytes, Stored]:
        """New constants, with older twins in place of some. The caller must drop those.

        A twin keeps its whole block alive. It is therefore taken only if at least half of that
        block is.
        """
        samples = {key: _sample(stored.data) for key, stored in made.items()}
        with self._lock:
            found = {key: twin for key in made if (twin := self._known.get(samples[key]))}
            twins = _filling_their_blocks(found)
            twins = _filling_their_blocks(
                {key: twin for key, twin in twins.items() if _are_equal(made[key].data, twin.data)}
            )
            self._known.update({samples[key]: made[key] for key in made if key not in twins})
        return {**made, **twins}


def _filling_their_blocks(twins: dict[bytes, Stored]) -> dict[bytes, Stored]:
    taken: Counter[MemoryBlock] = Counter()
    for twin in set(twins.values()):
        taken[twin.block] += twin.data.size
    return {key: x for key, x in twins.items() if 2 * taken[x.block] >= x.block.nbytes}


def _sample(data: Array) -> Hashable:
    # An odd step meets every byte of a cell, and not only the lowest, which is often zero.
    return data.size, hash(data[:: data.size // SAMPLED_BYTES | 1].tobytes())


def _are_equal(ours: Array, theirs: Array) -> bool:
    pieces = (slice(x, x + COMPARED_BYTES) for x in range(0, ours.size, COMPARED_BYTES))
    return all(np.array_equal(ours[piece], theirs[piece]) for piece in pieces)


TWINS = Twins()
forking.in_child(TWINS.reset)
