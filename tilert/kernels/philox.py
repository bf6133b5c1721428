"""Random numbers as a pure function of a key and a cell's number, so that any tile can make them.

The bits come from Philox-4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").
Each cell has a counter of its own, and so 128 bits.

The functions here take either NumPy's arrays or the Numbers of generated code, so both kinds of
kernel do the same operations. Those on floats are +, -, *, / and the square root in float64, which
IEEE 754 defines to the last bit. No product is fused with a sum, and no library's `log` or `sin` is
called, so every CPU gives the same numbers.
"""

from collections.abc import Callable, Sequence
from math import factorial, pi
from typing import Any, Literal, NamedTuple, TypeAlias

Distribution = Literal["uniform", "normal", "gumbel"]
"""Each in its standard form. The uniform one includes 0, and excludes 1."""
Words: TypeAlias = Any
"""Unsigned integers of 64 bits."""
Floats: TypeAlias = Any
"""Floats of 64 bits."""

ROUNDS = 10
MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
KEY_INCREMENTS = 0x9E3779B9, 0xBB67AE85
LOW_HALF = 2**32 - 1

FRACTION_BITS = 52
"""The stored bits of a float64's mantissa."""
BITS_OF_ONE = 0x3FF0000000000000
BITS_OF_ROOT_HALF = 0x3FE6A09E667F3BCD
BITS_OF_TWO_TO_52 = 0x4330000000000000
LN2 = 0.6931471805599453
SERIES_TERMS = 11
"""With so many terms, the series of the sine and of the logarithm are exact to float64."""


class Primitives(NamedTuple):
    """The operations for which arrays and generated code have no operator in common."""

    as_floats: Callable[[Words], Floats]
    """Reads the same bits as floats."""
    as_words: Callable[[Floats], Words]
    sqrt: Callable[[Floats], Floats]


def philox(key: Words, low: Words, high: Words) -> tuple[Words, Words]:
    """The 128 bits for the counter (`low`, `high`), as their low and their high word."""
    a, b, c, d = low & LOW_HALF, low >> 32, high & LOW_HALF, high >> 32
    first_key, second_key = key & LOW_HALF, key >> 32
    for _ in range(ROUNDS):
        first, second = a * MULTIPLIERS[0], c * MULTIPLIERS[1]
        a, b = (second >> 32) ^ b ^ first_key, second & LOW_HALF
        c, d = (first >> 32) ^ d ^ second_key, first & LOW_HALF
        first_key = (first_key + KEY_INCREMENTS[0]) & LOW_HALF
        second_key = (second_key + KEY_INCREMENTS[1]) & LOW_HALF
    return a | (b << 32), c | (d << 32)


def sample(
    distribution: Distribution, digits: int, bits: tuple[Words, Words], primitives: Primitives
) -> Floats:
    """One number for each 128 `bits`.

    A uniform number has only the `digits` binary digits of the type that it is stored in, since
    rounding could make it 1.
    """

    def fraction(word: Words, kept: int = FRACTION_BITS) -> Floats:
        """The leading bits of a word, as the digits after the binary point."""
        mantissa = (word >> (64 - kept)) << (FRACTION_BITS - kept)
        return primitives.as_floats(mantissa | BITS_OF_ONE) - 1

    if distribution == "uniform":
        return fraction(bits[0], min(digits, FRACTION_BITS))
    # Half a step keeps the fraction from 0, whose logarithm is infinite.
    exponential = -_log(fraction(bits[0]) + 2.0 ** -(FRACTION_BITS + 1), primitives)
    if distribution == "gumbel":
        return -_log(exponential, primitives)
    # This is Box and Muller's transform. Over half a turn, the sine takes each of its values once.
    angle = (fraction(bits[1]) - 0.5) * pi
    series = [(-1) ** n / factorial(2 * n + 1) for n in range(SERIES_TERMS)]
    return primitives.sqrt(exponential * 2) * _odd_series(angle, series)


def _log(x: Floats, primitives: Primitives) -> Floats:
    """The logarithm of a positive, normal number.

    It splits x into 2**exponent times a mantissa from sqrt(1/2) to sqrt(2), whose logarithm is
    2 atanh((mantissa - 1) / (mantissa + 1)).
    """
    shifted = primitives.as_words(x) + (BITS_OF_ONE - BITS_OF_ROOT_HALF)
    mantissa = primitives.as_floats((shifted & (2**FRACTION_BITS - 1)) + BITS_OF_ROOT_HALF)
    # Floats from 2**52 on are 1 apart, so this turns the biased exponent into a float.
    offset = primitives.as_floats((shifted >> FRACTION_BITS) | BITS_OF_TWO_TO_52)
    exponent = offset - (2.0**FRACTION_BITS + (BITS_OF_ONE >> FRACTION_BITS))
    series = [2 / (2 * n + 1) for n in range(SERIES_TERMS)]
    return exponent * LN2 + _odd_series((mantissa - 1) / (mantissa + 1), series)


def _odd_series(x: Floats, coefficients: Sequence[float]) -> Floats:
    """A polynomial in the powers 1, 3, 5, ... of x, by Horner's rule."""
    square, total = x * x, coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = square * total + coefficient
    return x * total
