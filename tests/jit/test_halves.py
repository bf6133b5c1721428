"""Generated code converts float16 and bfloat16 to the same bits as NumPy and ml_dtypes."""

import re

import ml_dtypes
import numpy as np
import pytest

from tests.kernels.test_native import ISA_NAMES, apply, natively
from tests.matching import assert_same_bits
from tests.planning import KERNEL_SETS
from tests.problems import Problem
from tilert.dtypes import BOOL, FLOAT32, FLOAT64
from tilert.jit import compiler, llvm
from tilert.jit.isa import ISAS
from tilert.kernels.instructions import Instruction
from tilert.kernels.native import functions
from tilert.kernels.native.elementwise import ElementwiseKernel
from tilert.kernels.native.epilogue import StreamedInput
from tilert.ops.elementwise import Elementwise

HALVES = [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]

pytestmark = [
    pytest.mark.parametrize("half", HALVES, ids=str),
    pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning"),
]
on_each_set = pytest.mark.parametrize("isa", ISA_NAMES)


def every(half):
    return np.arange(2**16, dtype=np.uint16).view(half)


def converted(x, dtype, isa):
    op = Elementwise.call("convert", x.dtype, to=np.dtype(dtype))
    return natively(Problem(op, [x]), KERNEL_SETS[isa])


def neighbours(half):
    """Each finite half from 0 up, the next one, and the float64 that is midway between them."""
    numbers = every(half)[: int(np.array(np.inf, half).view(np.uint16)) + 1]
    wide = numbers.astype(FLOAT64)
    wide[-1] = 2 * wide[-2] - wide[-3]  # infinity stands where the next power of two would
    return numbers[:-1], numbers[1:], (wide[:-1] + wide[1:]) / 2


@on_each_set
def test_every_half_widens_exactly(half, isa):
    for dtype in FLOAT32, FLOAT64, BOOL, *(other for other in HALVES if other != half):
        expected = every(half).astype(FLOAT32).astype(dtype)
        assert_same_bits(converted(every(half), dtype, isa), expected)


@on_each_set
def test_float32_rounds_to_the_nearest_half_and_ties_to_even(half, isa):
    ties = neighbours(half)[2].astype(FLOAT32)
    around = [np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf)]
    anything = np.random.default_rng(0).integers(0, 2**32, 100_003, np.uint32)
    # The least subnormal, the greatest number, and NaNs that rounding would turn into numbers.
    edges = np.array([1, 0x7F7FFFFF, 0x7F800001, 0x7FFFFFFF], np.uint32)
    exact = every(half).astype(FLOAT32)
    x = np.concatenate([exact, *around, anything.view(FLOAT32), edges.view(FLOAT32)])
    x = np.concatenate([x, -x])
    assert_same_bits(converted(x, half, isa), x.astype(half))


@on_each_set
def test_float64_is_rounded_only_once(half, isa):
    below, above, ties = neighbours(half)
    even = np.where(below.view(np.uint16) % 2, above, below)
    edges = np.array([1e-300, 1e300, np.inf, np.nan])
    x = np.concatenate([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf), edges])
    expected = np.concatenate([below, even, above, edges.astype(half)])
    assert_same_bits(converted(np.stack([x, -x]), half, isa), np.stack([expected, -expected]))


@on_each_set
@pytest.mark.parametrize("integer", ["bool", "int8", "uint16", "int64"])
def test_integers_convert_to_halves_and_back(half, isa, integer):
    whole = np.arange(-70_000, 70_001).astype(integer)
    assert_same_bits(converted(whole, half, isa), whole.astype(half))
    small = np.linspace(0, 127, 1001).astype(half)
    assert_same_bits(converted(small, integer, isa), small.astype(integer))


@on_each_set
def test_a_single_half_is_chosen_beside_a_row_of_them(half, isa):
    row, single = every(half)[5:], np.array(-2.5, half)
    condition = np.arange(row.size) % 3 == 0
    chosen = apply("where", condition, row, single, isa=KERNEL_SETS[isa])
    assert_same_bits(chosen, np.where(condition, row, single))


def test_arithmetic_on_halves_is_left_to_numpy(half):
    for name in "add", "less", "maximum":
        assert not functions.supports(Elementwise.call(name, half, half).program, [half, half])


@pytest.mark.parametrize("isa", ISAS)
def test_no_conversion_calls_a_library(half, isa):
    """The program converts to each type and back, with a sum that keeps the two from cancelling."""
    program, others = [], sorted(functions.TYPES, key=str)
    for slot, dtype in enumerate(others, 1):
        last = len(others) + len(program) if program else 0
        first = len(others) + len(program) + 1
        program += [
            Instruction("cast", (last,), dtype),
            Instruction("add", (first, slot), dtype),
            Instruction("cast", (first + 1,), half),
        ]
    inputs = tuple(StreamedInput(dtype, 1, False, False) for dtype in (half, *others))
    text = compiler.generate(ElementwiseKernel(tuple(program), half, 1, inputs), ISAS[isa], "f")
    listing = llvm.compile_ir(text, ISAS[isa], assembly=True)
    assert not re.findall(r"__(?:extend|trunc|gnu_|fix|float)\w+", listing)
    if half == np.float16 and isa != "baseline":
        assert ("fcvtl" if isa.startswith("neon") else "vcvtph2ps") in listing
