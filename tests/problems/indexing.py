from typing import get_args

import numpy as np
from hypothesis import strategies as st

from tests.problems import Problem, arrays, dtypes, problems_for, shapes
from tests.problems.movers import TYPES
from tilert.kernels.numpy.indexing import Combiner
from tilert.ops.indexing import Gather, Range, Scatter


@st.composite
def indices_into(draw, extent, shape):
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    return random.integers(-extent, extent, shape).astype(draw(st.sampled_from(["i8", "i4"])))


def thinned(shape):
    """`shape`, with some sizes of 1."""
    return st.tuples(*(st.sampled_from([size, 1]) for size in shape))


def some_axes(rank):
    return st.lists(st.integers(0, rank - 1), min_size=1, unique=True).map(tuple)


@problems_for(Range)
def ranges(draw):
    dtype = draw(dtypes("int64", "int32", "float64"))
    return Problem(Range(draw(st.integers(0, 70))), [draw(arrays((), dtype)) for _ in range(2)])


@problems_for(Gather)
def gathers(draw):
    out = draw(shapes(min_rank=1))
    axes = draw(some_axes(len(out)))
    shape = [draw(st.integers(1, 7)) if a in axes else n for a, n in enumerate(draw(thinned(out)))]
    indices = [draw(indices_into(shape[axis], draw(thinned(out)))) for axis in axes]
    return Problem(Gather(axes), [draw(arrays(shape, draw(TYPES))), *indices])


@problems_for(Scatter)
def scatters(draw):
    shape = draw(shapes(min_rank=1, max_size=5))
    axes, combiner = draw(some_axes(len(shape))), draw(st.sampled_from(get_args(Combiner)))
    counts = [draw(st.integers(1, 4 if a in axes else size)) for a, size in enumerate(shape)]
    dtype = draw(dtypes("int64", "uint8"))
    indices = [draw(indices_into(shape[axis], draw(thinned(counts)))) for axis in axes]
    inputs = [draw(arrays(shape, dtype)), draw(arrays(counts, dtype)), *indices]
    return Problem(Scatter(axes, combiner), inputs)
