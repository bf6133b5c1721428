"""The generator is Philox-4x32-10, and every kernel makes the same numbers of its bits."""

import numpy as np
import pytest

from tests.matching import assert_same_bits
from tests.planning import KERNEL_SETS, graph_of, program_of, run
from tests.problems import Problem
from tilert.dtypes import FLOAT64
from tilert.kernels.array_numbers import ArrayNumber
from tilert.kernels.philox import philox, sample
from tilert.ops.base import TensorSpec
from tilert.ops.random import Random
from tilert.region import Tile
from tilert.scheduler.problem import Target

DISTRIBUTIONS = "uniform", "normal", "gumbel"


def words(text):
    """Hexadecimal words of 32 bits, in pairs whose first is the low half."""
    halves = np.array([int(word, 16) for word in text.split()], "<u4")
    return list(halves.view("<u8")[:, None])


def problem(distribution, shape=(2, 3, 37)):
    op = Random(TensorSpec(shape, FLOAT64), distribution, stream=-7)
    return Problem(op, [np.array([-(2**62) - 5, 2**63 - 1])])


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            "243f6a88 85a308d3 13198a2e 03707344",
            "a4093822 299f31d0",
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    ],
)
def test_it_gives_the_known_answers_of_random123(counter, key, expected):
    bits = philox(*map(ArrayNumber, [*words(key), *words(counter)]))
    np.testing.assert_array_equal([word.cells for word in bits], words(expected))


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_every_instruction_set_gives_the_bits_of_numpy(distribution):
    given = problem(distribution)
    graph, inputs = graph_of(given)
    for isa in filter(None, KERNEL_SETS.values()):
        program = program_of(graph, Target(0, isa), passes=False)
        assert all(call.launch for call in program.plan.calls())
        assert_same_bits(run(program, inputs)[0], given.op.evaluate(*inputs))


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_the_series_are_exact_to_float64(distribution):
    given = problem(distribution, (20_000,))
    np.testing.assert_allclose(given.op.evaluate(*given.inputs), given.answer(), 1e-14, 1e-15)


def test_the_extreme_bits_give_numbers_within_range():
    bits = (ArrayNumber(np.array([0, 2**64 - 1], np.uint64)),) * 2
    assert sample("uniform", 24, bits).cells.tolist() == [0, 1 - 2**-24]
    for distribution in "normal", "gumbel":
        assert np.isfinite(sample(distribution, 24, bits).cells).all()


def test_cells_beyond_32_bits_have_numbers_of_their_own():
    given = problem("uniform", (2, 2**32))
    out = Tile(np.empty((2, 4)), (0, 0), given.op.spec.shape)
    given.op.compute(out, Tile.of(*given.inputs))
    assert len(np.unique(out.data)) == out.data.size
