"""Random numbers as a pure function of a key and a cell's number, so that any tile can make them.

The bits come from Philox-4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").
Each cell has a counter of its own, and so 128 bits.

Native kernels and, through `ArrayNumber`, NumPy's run the same formulas. Those on floats are from
`kernels/elementary`, so every CPU gives the same numbers.
"""

from math import factorial, pi
from typing import Literal

import numpy as np

from tilert.dtypes import FLOAT64, DType
from tilert.jit.values import Number
from tilert.kernels.elementary.exponentials import log
from tilert.kernels.elementary.floats import FRACTION_BITS, series

Distribution = Literal["uniform", "normal", "gumbel"]
"""Each in its standard form. The uniform one includes 0, and excludes 1."""

WORD: DType = np.dtype(np.uint64)
"""The type of keys, counters and random bits."""
ROUNDS = 10
MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
KEY_INCREMENTS = 0x9E3779B9, 0xBB67AE85
LOW_HALF = 2**32 - 1

BITS_OF_ONE = 0x3FF0000000000000
SINE_TERMS = 11
"""With so many terms, the series of the sine is exact to float64 over a quarter turn."""


def philox(key: Number, low: Number, high: Number) -> tuple[Number, Number]:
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


def sample(distribution: Distribution, digits: int, bits: tuple[Number, Number]) -> Number:
    """One number for each 128 `bits`.

    A uniform number has only the `digits` binary digits of the type that it is stored in, since
    rounding could make it 1.
    """

    def fraction(word: Number, kept: int = FRACTION_BITS) -> Number:
        """The leading bits of a word, as the digits after the binary point."""
        mantissa = (word >> (64 - kept)) << (FRACTION_BITS - kept)
        return (mantissa | BITS_OF_ONE).bits_as(FLOAT64) - 1

    if distribution == "uniform":
        return fraction(bits[0], min(digits, FRACTION_BITS))
    # Half a step keeps the fraction from 0, whose logarithm is infinite.
    exponential = -log(fraction(bits[0]) + 2.0 ** -(FRACTION_BITS + 1))
    if distribution == "gumbel":
        return -log(exponential)
    # This is Box and Muller's transform. Over half a turn, the sine takes each of its values once.
    angle = (fraction(bits[1]) - 0.5) * pi
    terms = [(-1) ** n / factorial(2 * n + 1) for n in range(SINE_TERMS)]
    return (exponential * 2).intrinsic("sqrt") * (angle * series(angle * angle, terms))
