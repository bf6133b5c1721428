"""Every operator keeps the promises of `Op`."""

from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.matching import assert_matches, assert_same_bits
from tests.problems import STRATEGIES
from tests.problems.elementwise import calls
from tilert.kernels.numpy.elementwise import FUNCTIONS
from tilert.ops.attention import Attention
from tilert.ops.base import WHOLE, Layout, Op
from tilert.ops.matmul import MatMul
from tilert.ops.recurrence import Recurrence
from tilert.ops.windowed import Conv
from tilert.region import Tile, dense_strides

THROUGH_BLAS = Conv, MatMul, Attention, Recurrence
"""The order of their sums follows the tile's shape."""

every_operator = pytest.mark.parametrize("op_type", STRATEGIES, ids=lambda op: op.__name__)


def random_boxes(data, shape, grains):
    intervals = []
    for size, grain in zip(shape, grains, strict=True):
        allowed = [] if grain == WHOLE else list(range(grain, size, grain))
        edges = data.draw(st.sets(st.sampled_from(allowed), max_size=2)) if allowed else []
        intervals.append(list(pairwise([0, *sorted(edges), size])) if size else [])
    return product(*intervals)


def compute_in_tiles(data, problem, kernel):
    """Each tile gets a copy of its footprint and nothing else, so it cannot read further."""
    op, specs = problem.op, problem.specs
    spec = op.infer(*specs)
    out = np.zeros(*spec)
    for box in random_boxes(data, spec.shape, op.grain(spec, *specs)):
        reads = zip(problem.inputs, op.footprint(spec, *specs), strict=True)
        tiles = [Tile.of(x, footprint.region(box, x.shape)) for x, footprint in reads]
        copies = [tile._replace(data=tile.data.copy()) for tile in tiles]
        for tile in copies:
            tile.data.flags.writeable = False
        with np.errstate(all="ignore"):
            kernel(Tile.of(out, box), *copies)
    return out


@every_operator
@given(data=st.data())
def test_tiles_need_only_their_footprints_and_match_the_reference(op_type, data):
    problem = data.draw(STRATEGIES[op_type])
    tiled = compute_in_tiles(data, problem, problem.op.compute)
    assert_matches(tiled, problem.answer())
    if op_type not in THROUGH_BLAS:
        assert_same_bits(tiled, problem.computed())


@pytest.mark.parametrize("op_type", [op for op in STRATEGIES if op.fold is not Op.fold])
@given(data=st.data())
def test_a_constant_has_the_same_bits_in_any_blocks(op_type, data):
    problem = data.draw(STRATEGIES[op_type])
    tiled = compute_in_tiles(data, problem, problem.op.fold)
    assert_matches(tiled, problem.answer())
    assert_same_bits(tiled, problem.op.evaluate(*problem.inputs))


@pytest.mark.parametrize("name", FUNCTIONS)
@given(data=st.data())
def test_each_function_matches_its_formula(name, data):
    problem = data.draw(calls(name))
    expected = problem.answer()
    for actual in problem.computed(), problem.op.evaluate(*problem.inputs):
        assert_matches(actual, expected)
        if expected.dtype == np.float64:  # the usual tolerance would let float32 arithmetic pass
            np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("op_type", [op for op in STRATEGIES if op.view is not Op.view])
@given(data=st.data())
def test_a_view_shows_what_the_kernel_computes(op_type, data):
    problem = data.draw(STRATEGIES[op_type])
    (x,), expected = problem.inputs, problem.answer()
    layout = problem.op.view(*problem.specs, Layout(0, dense_strides(x.shape)))
    assume(layout)  # Hypothesis fails the test if no problem has a view
    cells = zip(np.indices(expected.shape), layout.strides, strict=True)
    offsets = layout.offset + sum(index * stride for index, stride in cells)
    assert_same_bits(np.asarray(x.reshape(-1)[offsets]), expected)


@pytest.mark.parametrize("op_type", [op for op in STRATEGIES if op.permuted is not Op.permuted])
@given(data=st.data())
def test_a_permuted_operator_commutes_with_the_transpose(op_type, data):
    problem = data.draw(STRATEGIES[op_type])
    expected = problem.answer()
    order = tuple(data.draw(st.permutations(range(expected.ndim))))
    permuted = problem.op.permuted(order)
    assume(permuted)
    full = [x.reshape((1,) * (expected.ndim - x.ndim) + x.shape) for x in problem.inputs]
    actual = permuted.evaluate(*(x.transpose(order) for x in full))
    assert_matches(actual, expected.transpose(order))
