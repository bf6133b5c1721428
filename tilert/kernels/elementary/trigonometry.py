"""The trigonometric functions and their inverses, in float64."""

from functools import cache
from math import factorial, pi, sqrt

from tilert.dtypes import INT64
from tilert.jit.values import Number
from tilert.kernels.elementary.floats import (
    EXPONENT_BIAS,
    FRACTION_BITS,
    exact_sum,
    is_negative,
    magnitude,
    series,
    signed_like,
    split_mantissa,
)

DIGIT_BITS = 24
"""1 / (2 pi) is used in digits of this many bits, whose products with half a float64 are exact."""
DIGITS_USED = 9
"""With so many digits, an angle keeps its precision however close it is to a quarter turn."""
SKIPS = 32, 16, 8, 4, 2, 1
"""Any number of leading digits that an angle skips is a sum of some of these."""
PRECISION = DIGIT_BITS * (sum(SKIPS) + DIGITS_USED + 2)
"""The bits to which pi is computed: those of all the digits, and a margin for rounding."""


def sin(x: Number) -> Number:
    quarters, angle = _reduced(x)
    return x.equals(0).choose(x, _sine(quarters, angle))


def cos(x: Number) -> Number:
    quarters, angle = _reduced(x)
    return _sine(quarters + 1, angle)


def tan(x: Number) -> Number:
    quarters, angle = _reduced(x)
    return x.equals(0).choose(x, _sine(quarters, angle) / _sine(quarters + 1, angle))


def _sine(quarters: Number, angle: Number) -> Number:
    """The sine of some whole quarter turns and an angle of at most pi / 4, by Taylor's series."""
    square, quadrant = angle * angle, quarters - (quarters * 0.25).intrinsic("floor") * 4
    odd, even = (
        square * series(square, [(-1) ** n / factorial(2 * n + extra) for n in range(1, 9)])
        for extra in (1, 0)
    )
    size = (quadrant.equals(1) | quadrant.equals(3)).choose(even + 1, angle + angle * odd)
    return (quadrant >= 2).choose(-size, size)


def _reduced(x: Number) -> tuple[Number, Number]:
    """An angle as its nearest whole number of quarter turns, less whole turns, and the rest.

    This is Payne and Hanek's method. The angle is multiplied by 1 / (2 pi) a digit at a time, and
    whole turns are dropped from each exact product. A huge angle skips the leading digits, which
    would give only whole turns: 2**100 is a multiple of 2**48, and skips two.
    """
    exponent = (magnitude(x).bits_as(INT64) >> FRACTION_BITS) - EXPONENT_BIAS
    zero_bits, scaled = exponent - FRACTION_BITS, x
    digits = [x.like(digit) for digit in turn_digits(DIGIT_BITS, sum(SKIPS) + DIGITS_USED)]
    for count in SKIPS:
        skips = zero_bits >= count * DIGIT_BITS
        zero_bits = skips.choose(zero_bits - count * DIGIT_BITS, zero_bits)
        scaled = skips.choose(scaled * 2.0 ** (-count * DIGIT_BITS), scaled)
        digits = [skips.choose(*pair) for pair in zip(digits[count:], digits, strict=False)]
    turns, lost, parts = x.like(0), x.like(0), split_mantissa(scaled)
    for place, digit in enumerate(digits, 1):
        for part in parts:
            product = part * (digit * 2.0 ** (-place * DIGIT_BITS))
            turns, error = exact_sum(turns, product - product.intrinsic("rint"))
            lost += error
    quarters = (turns * 4).intrinsic("rint")
    angle = (turns - quarters * 0.25 + lost) * (2 * pi)
    return quarters, quarters.equals(0).choose((magnitude(x) < 1).choose(x, angle), angle)


@cache
def turn_digits(bits: int, count: int) -> list[int]:
    """The first `count` digits of 1 / (2 pi) after the point, in base 2**bits."""

    def arccot(n: int) -> int:
        odd_numbers = enumerate(range(1, PRECISION // 2, 2))
        return sum((-1) ** term * ((1 << PRECISION) // (odd * n**odd)) for term, odd in odd_numbers)

    turn = 8 * (4 * arccot(5) - arccot(239))  # Machin's formula, times 2**PRECISION.
    return [(1 << PRECISION + bits * place) // turn % 2**bits for place in range(1, count + 1)]


def atan2(y: Number, x: Number) -> Number:
    """The arctangent of a ratio below tan(pi / 8) is a series. Symmetries give the others."""
    rise, run = magnitude(y), magnitude(x)
    is_steep = rise > run
    ratio = is_steep.choose(run, rise) / is_steep.choose(rise, run)
    ratio = rise.equals(run).choose((rise > 0).choose(x.like(1), 0), ratio)  # Both 0, or infinite.
    is_turned = ratio > sqrt(2) - 1
    small = is_turned.choose((ratio - 1) / (ratio + 1), ratio)
    square = small * small
    angle = small + small * square * series(square, [(-1) ** n / (2 * n + 1) for n in range(1, 22)])
    angle = is_turned.choose(angle + pi / 4, angle)
    angle = is_steep.choose(pi / 2 - angle, angle)
    return signed_like(is_negative(x).choose(pi - angle, angle), y)


def atan(x: Number) -> Number:
    return atan2(x, x.like(1))


def asin(x: Number) -> Number:
    return atan2(x, _other_side(x))


def acos(x: Number) -> Number:
    return atan2(_other_side(x), x)


def _other_side(x: Number) -> Number:
    """sqrt(1 - x**2), in a form that keeps its precision near 1."""
    return ((1 - x) * (1 + x)).intrinsic("sqrt")
