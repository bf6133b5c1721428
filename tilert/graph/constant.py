"""Constants, kept as recipes: a stored weight and the operators to apply to it.

Tracing and passes only add to a recipe. Its array is made once, when a plan first needs it.
"""

import pickle
import secrets
from collections.abc import Callable
from hashlib import blake2b

import numpy as np

from tilert.dtypes import TEXT
from tilert.graph.blockwise import Step, write_blockwise
from tilert.ops.base import Op, TensorSpec
from tilert.region import Array

SMALL = 4096
"""A constant of up to this many elements is computed at once. Tensors of sizes are far smaller."""
MAX_GROWTH = 5
"""How many times larger than its inputs a constant may be. Winograd's filters grow fourfold."""
LARGEST = 1 << 29
"""No operator makes a constant of more elements than this, unless an input has as many."""


class Constant:
    """An array that is known before any run. Equal keys mean equal contents."""

    spec: TensorSpec
    _key: bytes

    @property
    def key(self) -> bytes:
        return self._key

    @property
    def stored(self) -> int:
        """How many stored elements it is made from. That is at most as many as it has."""
        return self.spec.size

    def array(self) -> Array:
        """The contents, which the caller must not change."""
        raise NotImplementedError

    def write(self, out: Array) -> None:
        """Puts the contents in `out`, using little other memory."""
        out[...] = self.array()


class Literal(Constant):
    """An array that is in memory. Its key is a digest of its contents."""

    def __init__(self, array: Array) -> None:
        self.spec = TensorSpec(array.shape, array.dtype)
        self._array, self._key = array, b""

    @property
    def key(self) -> bytes:
        if not self._key:
            array = self._array
            contents = pickle.dumps([*array.flat]) if array.dtype == TEXT else array.tobytes()
            kind = f"{array.shape}{array.dtype.str}{array.dtype.type.__name__}"
            self._key = _digest(kind.encode(), contents)
        return self._key

    def array(self) -> Array:
        return self._array


class Weight(Constant):
    """An array of a model, read only when a plan needs it. Make one per weight, not per trace."""

    def __init__(self, spec: TensorSpec, read: Callable[[], Array]) -> None:
        self.spec = spec
        self._read = read
        self._key = secrets.token_bytes(16)

    def array(self) -> Array:
        return self._read()


class Derived(Constant):
    """The result of an operator on other constants."""

    def __init__(self, spec: TensorSpec, op: Op, inputs: tuple[Constant, ...]) -> None:
        self.spec = spec
        self.op = op
        self.inputs = inputs
        self._key = _digest(repr(op).encode(), *(constant.key for constant in inputs))
        self._stored = min(spec.size, sum(constant.stored for constant in set(inputs)))

    @property
    def stored(self) -> int:
        return self._stored

    def array(self) -> Array:
        """Computes each step whole, so the reference does not depend on how `write` cuts."""
        made: dict[Constant, Array] = {}
        for constant in self._recipe():
            if isinstance(constant, Derived):
                made[constant] = constant.op.evaluate(*(made[x] for x in constant.inputs))
            else:
                made[constant] = constant.array()
        return made[self]

    def write(self, out: Array) -> None:
        if not out.size:
            return
        steps: dict[Constant, Step] = {}
        for x in self._recipe():
            if isinstance(x, Derived):
                steps[x] = Step(x.spec, x.op, [steps[source] for source in x.inputs])
            else:
                steps[x] = Step(x.spec)
        stored = {step: x.array() for x, step in steps.items() if step.op is None}
        write_blockwise(list(steps.values()), stored, out)

    def _recipe(self) -> list[Constant]:
        """All that it is made from, each after its inputs, and lastly itself.

        The walk has a stack of its own, since a recipe may be deeper than Python's.
        """
        listed: dict[Constant, None] = {}
        pending: list[Constant] = [self]
        while pending:
            inputs = last.inputs if isinstance(last := pending[-1], Derived) else ()
            if missing := [source for source in inputs if source not in listed]:
                pending += missing
            else:
                listed[pending.pop()] = None
        return list(listed)


def weight(spec: TensorSpec, read: Callable[[], Array]) -> Constant:
    """A model's stored array. `read` gives exactly `spec`, and is called at once if it is small.

    A small one is copied, since a view would fetch the pages of a mapped file in every trace.
    """
    return Literal(read().copy()) if spec.size <= SMALL else Weight(spec, read)


def held(array: Array) -> Constant:
    """A stored array that is already in memory, and that nobody will change."""
    return weight(TensorSpec(array.shape, array.dtype), array.view)


def fold(spec: TensorSpec, op: Op, inputs: tuple[Constant, ...]) -> Constant | None:
    """The result of `op` as a constant, unless it is so much larger that tiles should make it."""
    literals = all(isinstance(source, Literal) and source.spec.size <= SMALL for source in inputs)
    if literals and spec.size <= SMALL:
        return Literal(np.asarray(op.evaluate(*(source.array() for source in inputs))))
    if spec.size > max([LARGEST, *(source.spec.size for source in inputs)]):
        return None
    given, stored = sum(x.spec.size for x in inputs), sum(x.stored for x in inputs)
    if spec.size <= min(_grown(given), _grown(_grown(stored))):  # `stored` bounds a series of steps
        return Derived(spec, op, inputs)
    return None


def _grown(size: int) -> int:
    """The most elements that one operator may make of `size`. Small constants may grow more."""
    return MAX_GROWTH * size + 64 * SMALL


def _digest(*parts: bytes) -> bytes:
    return blake2b(b"".join(parts), digest_size=16).digest()
