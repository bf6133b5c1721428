"""Gives each random node of each run, loop step and patch numbers of its own.

A random model has one more input than it declares: the run's key, which is a seed and the number of
a draw. So the key is data. A new run needs no new plan, nothing random is folded, and a tile that
is computed again gives what it gave before.

Draws are numbered by sums that wrap around in 64 bits. A *stream* is a hash of a node's name:

    the third run                           2
    its node "noise"                        2 + stream("noise")
    "noise" in step 4 of the loop "scan"    2 + (4 + 1) * stream("scan") + stream("noise")

Two such sums are equal with a chance of about 2**-63. None depends on how the work is cut, or on
whether a loop is unrolled.
"""

import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b
from numbers import Integral
from typing import Any

import numpy as np

from tilert.errors import InputError
from tilert.graph.core import Graph, Value
from tilert.ops.random import KEY
from tilert.region import Array


class Draws:
    """The key of a run or of one step of a loop, and the streams that have been taken from it."""

    def __init__(self, key: Value) -> None:
        self.key = key
        self._taken: Counter[str] = Counter()

    def next_stream(self) -> int:
        """A stream for the node being traced. A function that is called again gets a new one."""
        name = "".join(node.name for node in self.key.graph.current)
        self._taken[name] += 1
        # A step's number is multiplied by it, and an odd factor keeps all numbers distinct.
        return hashed(name, self._taken[name]) | 1


def hashed(*fields: str | float) -> int:
    """An int64 that depends on all of `fields`, and is the same in every process."""
    return int.from_bytes(blake2b(ascii(fields).encode(), digest_size=8).digest(), signed=True)


def check_seed(seed: Any) -> None:
    is_whole = isinstance(seed, Integral) and not isinstance(seed, bool)
    if seed is not None and not (is_whole and 0 <= int(seed) < 2**64):
        raise InputError(f"seed must be None or a whole number from 0 to 2**64 - 1, not {seed!r}")


def run_key(seed: int | None, number: int) -> Array:
    """The key of the run with this number. Without a seed, the operating system draws one."""
    words = [secrets.randbits(64) if seed is None else int(seed), number]
    return np.array(words, np.uint64).view(KEY.dtype)


def add_key_input(graph: Graph) -> None:
    """Adds the input for the key, after the model's own, and has random nodes draw from it."""
    name = "random key"
    while name in graph.inputs:
        name += "'"
    graph.draws = Draws(graph.input(name, KEY))


def draws_of(graph: Graph) -> Draws:
    """A graph that is traced only for its shapes has no key, and gets one without contents."""
    return graph.draws or Draws(Value(graph, KEY))


@contextmanager
def in_step(key: Value, stream: int, number: Value) -> Iterator[None]:
    """Within the block, random nodes draw for the step with this `number` of a loop."""
    graph = key.graph
    own = key + (number + 1) * graph.constant([0, stream], KEY.dtype)
    outer, graph.draws = graph.draws, Draws(own)
    try:
        yield
    finally:
        graph.draws = outer
