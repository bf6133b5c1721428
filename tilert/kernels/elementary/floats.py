"""The arithmetic that elementary functions are built from: series, exact sums and exponents.

A pair is two float64 numbers that stand for their sum, and so hold about 106 bits. The second is
the rounding error of the first: 1 + 2**-60 is the pair (1, 2**-60).
"""

from collections.abc import Sequence
from typing import TypeAlias

from tilert.dtypes import FLOAT64, INT64
from tilert.jit.values import Number

Pair: TypeAlias = tuple[Number, Number]

FRACTION_BITS = 52
"""The stored bits of a float64's mantissa."""
EXPONENT_BIAS = 1023
UNIT_STEPS = 2.0**FRACTION_BITS
"""From this number on floats are 1 apart, so a small whole number that is added to it becomes the
low bits of the sum."""


def magnitude(x: Number) -> Number:
    return x.intrinsic("fabs")


def signed_like(x: Number, sign: Number) -> Number:
    return x.intrinsic("copysign", sign)


def is_negative(x: Number) -> Number:
    """Whether the sign bit is set, as it is in -0."""
    return x.bits_as(INT64) < 0


def series(x: Number, coefficients: Sequence[float]) -> Number:
    """A polynomial by Horner's rule, with the constant term first. No multiply-add is fused."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def exact_sum(a: Number, b: Number) -> Pair:
    """Knuth's two-sum."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def exact_product(a: Number, b: Number) -> Pair:
    """Dekker's product. The parts are so short that their products lose next to nothing."""
    (a_high, a_low), (b_high, b_low), product = split_mantissa(a), split_mantissa(b), a * b
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def split_mantissa(x: Number) -> Pair:
    """The leading 26 bits of a finite number, and the other 27."""
    high = (x.bits_as(INT64) & -(1 << 27)).bits_as(FLOAT64)
    return high, x - high


def power_of_two(exponent: Number) -> Number:
    """2**exponent, for a whole float64 from -1022 to 1023."""
    biased = exponent + (UNIT_STEPS + EXPONENT_BIAS)
    return (biased.bits_as(INT64) << FRACTION_BITS).bits_as(FLOAT64)


def times_power_of_two(x: Number, exponent: Number) -> Number:
    """x * 2**exponent, in two steps, so that the result may be subnormal or overflow."""
    half = (exponent * 0.5).intrinsic("floor")
    return x * power_of_two(half) * power_of_two(exponent - half)
