"""The elementary functions are as accurate as they state, and the same in NumPy and native code."""

import math
from itertools import product

import numpy as np
import pytest

from tests.kernels.test_native import ISA_NAMES, apply
from tests.planning import KERNEL_SETS
from tilert.kernels.elementary import FUNCTIONS
from tilert.kernels.elementary.trigonometry import turn_digits
from tilert.kernels.numpy import elementwise
from tilert.ops.elementwise import Elementwise

SPECIAL = [0, 0.5, 1, 2, 3, np.pi, np.pi / 2, 709.78, 710.47, 745, 5e-324, 1.79e308, np.inf, np.nan]
NEAREST_TO_A_QUARTER_TURN = 6381956970095103 * 2.0**797


def arguments(name):
    """Numbers of every size, usual ones, those near 1, and all the pairs of special ones."""
    random, arity = np.random.default_rng(0), elementwise.FUNCTIONS[name].arity

    def numbers():
        anything = random.integers(0, 2**64, 4000, np.uint64).view(np.float64)
        usual = random.standard_normal(8000) * random.choice([1e-9, 0.1, 1, 10, 300], 8000)
        near_one = 1 + random.standard_normal(1000) * 10.0 ** -random.integers(1, 16, 1000)
        return np.concatenate([np.where(np.isnan(anything), 7, anything), usual, near_one])

    special = np.array([*product([*SPECIAL, *np.negative(SPECIAL)], repeat=arity)])
    return [np.concatenate([numbers(), column]) for column in special.T]


def folded(name, *inputs):
    return Elementwise.call(name, *(x.dtype for x in inputs)).evaluate(*inputs)


def from_the_maths_library(name, *inputs):
    out = np.empty(inputs[0].shape)
    with np.errstate(all="ignore"):
        elementwise.FUNCTIONS[name].apply(*(x.astype(np.float64) for x in inputs), out=out)
    return out


def assert_within(actual, expected, units):
    is_number = ~np.isnan(expected)
    assert np.array_equal(~np.isnan(actual), is_number)
    a, b = (x[is_number].view(f"i{x.itemsize}").astype(object) for x in (actual, expected))
    assert np.all(np.abs(a - b) <= np.broadcast_to(units, is_number.shape)[is_number])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_result_is_within_four_units_in_the_last_place(name):
    inputs = arguments(name)
    expected = from_the_maths_library(name, *inputs)
    if name == "logistic":  # NumPy's formula overflows where the result is subnormal.
        expected = np.where(inputs[0] < -700, from_the_maths_library("exp", *inputs), expected)
    is_extreme = (np.abs(expected) > 1e30) | (np.abs(expected) < 1e-30)
    assert_within(folded(name, *inputs), expected, np.where(is_extreme & (name == "power"), 32, 4))


@pytest.mark.parametrize("name", sorted(FUNCTIONS.keys() - {"sin", "cos"}))
def test_a_float32_constant_is_the_float64_one_rounded(name):
    with np.errstate(over="ignore"):
        inputs = [x.astype(np.float32) for x in arguments(name)]
        expected = from_the_maths_library(name, *inputs).astype(np.float32)
    assert_within(folded(name, *inputs), expected, 1)


@pytest.mark.parametrize("isa", ISA_NAMES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_generated_code_gives_the_bits_of_a_constant(name, isa):
    inputs = arguments(name)
    assert_within(apply(name, *inputs, isa=KERNEL_SETS[isa]), folded(name, *inputs), 0)


def test_a_power_that_a_float_holds_is_exact():
    cases = [(b, n, b**n) for b in range(-40, 41) for n in range(54) if abs(b**n) < 2**53]
    cases += [(2, n, math.ldexp(1, n)) for n in range(-1074, 1024)]
    cases += [(n * n, 0.5, n) for n in range(2000)] + [(10, n, 10**n) for n in range(23)]
    bases, exponents, powers = np.array(cases, np.float64).T
    assert np.array_equal(folded("power", bases, exponents), powers)


def test_the_angle_that_is_hardest_to_reduce_keeps_twelve_digits():
    cosine = folded("cos", np.array([NEAREST_TO_A_QUARTER_TURN]))
    assert cosine == pytest.approx(-4.687165924254628e-19, rel=1e-12, abs=0)


def test_the_digits_of_a_turn_agree_in_any_base():
    (whole,), parts = turn_digits(96, 1), turn_digits(24, 4)
    assert whole == sum(digit << 24 * (3 - place) for place, digit in enumerate(parts))
    assert whole / 2**96 == 1 / (2 * math.pi)
