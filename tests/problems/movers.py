from math import prod

from hypothesis import strategies as st

from tests.problems import Problem, arrays, channels, dtypes, problems_for, shapes, stretchable
from tilert.ops.base import TensorSpec, replace_at
from tilert.ops.dummy import Dummy
from tilert.ops.movers import Concat, Expand, Reshape, Slice, Transpose

TYPES = dtypes("uint8", "float16", "int64")


@st.composite
def grouped(draw, factors):
    """A shape whose sizes are products of `factors`, each used once."""
    order = draw(st.one_of(st.just(factors), st.permutations(factors)))
    edges = sorted(draw(st.lists(st.integers(0, len(factors)), max_size=3)))
    return tuple(prod(order[a:b]) for a, b in zip([0, *edges], [*edges, None], strict=True))


@problems_for(Reshape)
def reshapes(draw):
    factors = draw(shapes(max_rank=5, max_size=5))
    x = draw(arrays(draw(grouped(factors)), draw(TYPES)))
    return Problem(Reshape(draw(grouped(factors))), [x])


@problems_for(Transpose)
def transposes(draw):
    shape = draw(st.one_of(shapes(), st.tuples(channels(), st.integers(1, 3), channels())))
    order = tuple(draw(st.permutations(range(len(shape)))))
    return Problem(Transpose(order), [draw(arrays(shape, draw(TYPES)))])


@problems_for(Slice)
def slices(draw):
    shape = draw(shapes(max_size=19))
    ranges = tuple(range(size)[draw(st.slices(size))] or range(size) for size in shape)
    return Problem(Slice(ranges), [draw(arrays(shape, draw(TYPES)))])


@problems_for(Concat)
def concats(draw):
    shape, dtype = draw(shapes(min_rank=1)), draw(TYPES)
    axis = draw(st.integers(0, len(shape) - 1))
    sizes = draw(st.lists(st.integers(0, 19), min_size=1, max_size=4))
    inputs = [draw(arrays(replace_at(shape, axis, size), dtype)) for size in sizes]
    return Problem(Concat(axis), inputs)


@problems_for(Expand)
def expands(draw):
    shape = draw(shapes())
    return Problem(Expand(shape), [draw(arrays(draw(stretchable(shape)), draw(TYPES)))])


@problems_for(Dummy)
def dummies(draw):
    x = draw(arrays(draw(shapes()), draw(TYPES)))
    return Problem(Dummy(TensorSpec(draw(shapes()), x.dtype)), [x])
