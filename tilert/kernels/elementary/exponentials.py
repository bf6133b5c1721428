"""Exponentials, logarithms, powers and the hyperbolic functions, in float64."""

from collections.abc import Callable
from math import factorial, inf, nan

from tilert.dtypes import FLOAT64, INT32, INT64
from tilert.jit.values import Number
from tilert.kernels.elementary.floats import (
    FRACTION_BITS,
    Pair,
    exact_product,
    exact_sum,
    is_negative,
    magnitude,
    power_of_two,
    series,
    signed_like,
    times_power_of_two,
)

LN2 = 0.6931471805599453
LN2_HIGH, LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
"""log(2) in two parts. The first has 32 bits, so its product with any exponent is exact."""
BITS_OF_ROOT_HALF = 0x3FE6A09E667F3BCD
SMALLEST_NORMAL = 2.0**-1022
EXP_LIMIT = 750
"""Beyond this argument, in either direction, exp is 0 or infinite."""
NEGLIGIBLE_EXP = 40
"""e**-40 is lost beside 1."""


def exp(x: Number) -> Number:
    return _exp_of_pair(x, x.like(0))


def expm1(x: Number) -> Number:
    exponent, (rest, error) = _reduced(x.at_least(-NEGLIGIBLE_EXP), x.like(0))
    near = rest + _beyond_linear(rest, error)
    # Halves are summed, because 2**1024 is not a float64.
    half = power_of_two(exponent.at_most(1024) - 1)
    far = (exponent > 1024).choose(x.like(inf), (half * near + (half - 0.5)) * 2)
    return signed_like(exponent.equals(0).choose(near, far), x)


def logistic(x: Number) -> Number:
    small = exp(-magnitude(x))
    return (x < 0).choose(small, 1) / (small + 1)


def _exp_of_pair(high: Number, low: Number, doublings: int = 0) -> Number:
    """e**(high + low) * 2**doublings."""
    exponent, (rest, error) = _reduced(high, low)
    leading, lost = exact_sum(rest.like(1), rest)
    return times_power_of_two(leading + (lost + _beyond_linear(rest, error)), exponent + doublings)


def _reduced(high: Number, low: Number) -> tuple[Number, Pair]:
    """Splits high + low into exponent * log(2), and a rest of at most log(2) / 2."""
    bounded = high.at_least(-EXP_LIMIT).at_most(EXP_LIMIT)
    exponent = (bounded * (1 / LN2)).intrinsic("rint")
    return exponent, exact_sum(bounded - exponent * LN2_HIGH, low - exponent * LN2_LOW)


def _beyond_linear(rest: Number, error: Number) -> Number:
    """e**(rest + error) - 1 - rest, by Taylor's series."""
    higher = series(rest, [1 / factorial(n) for n in range(2, 15)])
    return rest * rest * higher + (error + error * rest)


def log(x: Number) -> Number:
    exponent, fraction = _split(x)
    ratio = fraction / (fraction + 2)
    # 2 * ratio equals fraction - ratio * fraction, in which only the small term is rounded.
    small = ratio * (fraction - _atanh_tail(ratio)) - exponent * LN2_LOW
    return with_limits_of_log(exponent * LN2_HIGH + (fraction - small), x)


def log1p(x: Number, log: Callable[[Number], Number] = log) -> Number:
    """The logarithm of 1 + x as it rounds, corrected by what the rounding lost."""
    total = x + 1
    correction = ((total > 0) & (total < inf)).choose((x - (total - 1)) / total, 0)
    return signed_like(log(total) + correction, x)


def with_limits_of_log(result: Number, x: Number) -> Number:
    """`result` where x is positive and finite, and elsewhere the logarithm of x."""
    special = x.equals(0).choose(x.like(-inf), (x < 0).choose(x.like(nan), x))
    return ((x > 0) & (x < inf)).choose(result, special)


def split_normal(x: Number) -> tuple[Number, Number]:
    """Splits a positive, normal x into 2**exponent * (1 + fraction).

    1 + fraction is from sqrt(1/2) to sqrt(2). Its logarithm is 2 atanh(ratio), for ratio = fraction
    / (fraction + 2), whose series converges fast.
    """
    bits = x.bits_as(INT64)
    exponent = (bits - BITS_OF_ROOT_HALF) >> FRACTION_BITS
    return exponent.to(INT32).to(FLOAT64), (bits - (exponent << FRACTION_BITS)).bits_as(FLOAT64) - 1


def _split(x: Number) -> tuple[Number, Number]:
    """As `split_normal`, for subnormal numbers too."""
    is_subnormal = x < SMALLEST_NORMAL
    exponent, fraction = split_normal(is_subnormal.choose(x * 2.0**FRACTION_BITS, x))
    return is_subnormal.choose(exponent - FRACTION_BITS, exponent), fraction


def _atanh_tail(ratio: Number) -> Number:
    """2 atanh(ratio) / ratio - 2."""
    square = ratio * ratio
    return square * series(square, [2 / n for n in range(3, 27, 2)])


def _log_as_pair(x: Number) -> Pair:
    """The logarithm of a positive, finite number, to about 58 bits."""
    exponent, fraction = _split(x)
    ratio = fraction / (fraction + 2)
    product, error = exact_product(ratio, fraction)
    ratio_error = (fraction - ratio * 2 - product - error) / (fraction + 2)
    high, lost = exact_sum(exponent * LN2_HIGH, ratio * 2)
    tail = ratio * _atanh_tail(ratio) + ratio_error * (ratio * ratio * 2 + 2)
    return exact_sum(high, lost + exponent * LN2_LOW + tail)


def power(base: Number, exponent: Number) -> Number:
    """e**(exponent * log(base)), with so many spare bits that 10**2 is exactly 100."""
    size = magnitude(base)
    logarithm, low = _log_as_pair(size)
    product, error = exact_product(with_limits_of_log(logarithm, size), exponent)
    error = (magnitude(product) < EXP_LIMIT).choose(error + low * exponent, 0)
    is_one = exponent.equals(0) | base.equals(1) | (size.equals(1) & exponent.equals(exponent))
    result = is_one.choose(base.like(1), _exp_of_pair(product, error))

    def is_whole(x: Number) -> Number:
        return x.intrinsic("floor").equals(x)

    is_odd = is_whole(exponent) & is_whole(exponent * 0.5).equals(False)
    has_no_root = (base < 0) & (base > -inf) & is_whole(exponent).equals(False)
    return has_no_root.choose(base.like(nan), (is_negative(base) & is_odd).choose(-result, result))


def sinh(x: Number) -> Number:
    size = magnitude(x)
    rise = expm1(size.at_most(NEGLIGIBLE_EXP))
    near = (rise + rise / (rise + 1)) * 0.5
    return signed_like((size > NEGLIGIBLE_EXP).choose(_exp_of_pair(size, x.like(0), -1), near), x)


def cosh(x: Number) -> Number:
    half = _exp_of_pair(magnitude(x), x.like(0), -1)
    return half + 0.25 / half


def tanh(x: Number) -> Number:
    rise = expm1((magnitude(x) * 2).at_most(NEGLIGIBLE_EXP))
    return signed_like(rise / (rise + 2), x)


def asinh(x: Number) -> Number:
    size, square = magnitude(x), x * x
    return signed_like(_area(size, size + square / ((square + 1).intrinsic("sqrt") + 1)), x)


def acosh(x: Number) -> Number:
    excess = x - 1
    return _area(x, excess + excess.intrinsic("sqrt") * (x + 1).intrinsic("sqrt"))


def _area(x: Number, excess: Number) -> Number:
    """log(1 + excess), where that sum tends to 2 x, and might overflow on the way."""
    is_huge = x > 2.0**60
    return log1p(is_huge.choose(x, excess)) + is_huge.choose(x.like(LN2), 0)


def atanh(x: Number) -> Number:
    size = magnitude(x)
    return signed_like(log1p(size * 2 / (1 - size)) * 0.5, x)
