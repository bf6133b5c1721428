"""A recipe that is followed a block at a time gives the same bits, in little memory."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.matching import assert_same_bits
from tests.problems import STRATEGIES
from tilert.dtypes import FLOAT32, INT32
from tilert.graph import blockwise
from tilert.graph.constant import Derived, Literal
from tilert.graph.core import Graph
from tilert.lowering import compose
from tilert.lowering.padding import pad
from tilert.lowering.quantisation import dequantise
from tilert.ops.movers import Slice
from tilert.ops.reductions import Reduce

FOLDABLE = [op_type for op_type in STRATEGIES if op_type.foldable]


def written(constant):
    constant.write(out := np.zeros(*constant.spec))
    return out


def derived(op, *inputs):
    return Derived(op.infer(*(x.spec for x in inputs)), op, inputs)


def copied(constant):
    return derived(Slice(tuple(map(range, constant.spec.shape))), constant)


@pytest.mark.parametrize("op_type", FOLDABLE, ids=lambda op: op.__name__)
@given(data=st.data(), block_bytes=st.sampled_from([32, 256]), is_last=st.booleans())
def test_every_operator_gives_the_bits_that_it_gives_whole(op_type, data, block_bytes, is_last):
    problem = data.draw(STRATEGIES[op_type])
    constant = derived(problem.op, *(copied(Literal(x)) for x in problem.inputs))
    assume(constant.spec.nbytes <= 200 * block_bytes)
    constant = constant if is_last else copied(constant)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blockwise, "BLOCK_BYTES", block_bytes)
        assert_same_bits(written(constant), constant.array())


def panels(matrix):
    padded = pad(matrix, [(0, 0), (0, -matrix.shape[1] % 48)])
    return compose.transpose(compose.reshape(padded, (matrix.shape[0], -1, 48)), (1, 0, 2))


def scales(*shape):
    return np.random.default_rng(1).random(shape, np.float32)


def centred(q):
    x = compose.cast(q, FLOAT32)
    return x - x.graph.add(Reduce("max", (0,)), x)


def winograd_filters(q):
    taps = compose.reshape(dequantise(q, np.float32(0.1)), (-1, 8, 1000))
    return compose.matmul(q.graph.constant(scales(16, 8)), taps)


RECIPES = {
    "by columns": lambda q: panels(dequantise(q, scales(1000), np.int8(3), axis=1)),
    "by blocks": lambda q: panels(dequantise(q, scales(32, 1000), axis=0, block=32)),
    "transposed": lambda q: panels(compose.transpose(dequantise(q, np.float32(0.1)), (1, 0))),
    "column sums": lambda q: q.graph.add(Reduce("sum", (0,)), compose.cast(q, INT32)),
    "read twice": centred,
    "a batch of products": winograd_filters,
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_weight_is_made_in_a_few_blocks_of_memory(name, monkeypatch):
    monkeypatch.setattr(blockwise, "BLOCK_BYTES", 64 << 10)
    cells = np.random.default_rng(0).integers(-128, 128, (1024, 1000), np.int8)
    constant = RECIPES[name](Graph().constant(cells)).constant
    out = np.zeros(*constant.spec)
    tracemalloc.start()
    try:
        constant.write(out)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_same_bits(out, constant.array())
    assert peak < 10 * blockwise.BLOCK_BYTES


def test_a_recipe_may_be_deeper_than_pythons_stack(monkeypatch):
    monkeypatch.setattr(blockwise, "BLOCK_BYTES", 16 << 10)
    x = Graph().constant(np.arange(5000, dtype=np.int32))
    for _ in range(1500):
        x = x + 1
    assert_same_bits(written(x.constant), np.arange(1500, 6500, dtype=np.int32))
