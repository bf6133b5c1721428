"""Random problems: an operator with inputs, which knows its naive answer.

Each module here registers strategies with `@problems_for(SomeOp)`, and every property test then
runs over them.
"""

from dataclasses import dataclass
from importlib import import_module
from pkgutil import iter_modules
from unittest.mock import patch

import numpy as np
from hypothesis import strategies as st

from tilert.dtypes import TEXT, kind
from tilert.ops.base import Op, TensorSpec
from tilert.reference.interpreter import apply

STRATEGIES = {}


@dataclass
class Problem:
    op: Op
    inputs: list

    @property
    def specs(self):
        return [TensorSpec(x.shape, x.dtype) for x in self.inputs]

    def answer(self):
        return apply(self.op, *self.inputs)

    def computed(self):
        """The result of the NumPy kernel that a run uses, as one tile."""
        with patch.object(type(self.op), "fold", type(self.op).compute):
            return self.op.evaluate(*self.inputs)

    def __repr__(self):
        return f"{self.op} of {', '.join(map(str, self.specs))}"


def problems_for(op_type):
    """Registers a function of `draw` that returns a Problem."""

    def register(function):
        STRATEGIES[op_type] = st.composite(function)()
        return function

    return register


@st.composite
def arrays(draw, shape, dtype="float32"):
    """Seeded noise: floats about 1 in size, integers up to 9."""
    random, dtype = np.random.default_rng(draw(st.integers(0, 2**16))), np.dtype(dtype)
    if kind(dtype) == "f":
        return np.asarray(random.standard_normal(shape)).astype(dtype)
    low, high = {"i": (-9, 10), "b": (0, 2)}.get(kind(dtype), (0, 10))
    numbers = np.asarray(random.integers(low, high, shape))
    return numbers.astype(str).astype(TEXT) if dtype == TEXT else numbers.astype(dtype)


def shapes(min_rank=0, max_rank=4, min_size=1, max_size=7):
    return st.lists(st.integers(min_size, max_size), min_size=min_rank, max_size=max_rank).map(
        tuple
    )


def channels():
    """Counts on both sides of every vector and register-tile width."""
    return st.one_of(st.integers(1, 9), st.sampled_from([15, 16, 17, 24, 31, 33, 48, 64, 65, 70]))


def dtypes(*names):
    """float32 about half of the time."""
    return st.one_of(st.just("float32"), st.sampled_from(names)).map(np.dtype)


@st.composite
def stretchable(draw, shape):
    """A shape that broadcasts to `shape`."""
    kept = shape[draw(st.integers(0, len(shape))) :] if draw(st.booleans()) else shape
    return tuple(draw(st.sampled_from([size, size, 1])) for size in kept)


for _family in iter_modules(__path__):
    import_module(f"{__name__}.{_family.name}")
