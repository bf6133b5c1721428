"""Elementwise functions on vectors. Error bounds are for float32, against the exact result."""

from collections.abc import Callable, Sequence
from math import factorial, inf, log, pi, sqrt
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tilert.dtypes import FLOAT32, INT32, DType
from tilert.kernels.instructions import Program

if TYPE_CHECKING:
    from tilert.jit.values import Number

TYPES = frozenset(map(np.dtype, "?bBhHiIqQfd"))
"""Bool, the integers of 8 to 64 bits, float32 and float64."""

ROUNDING_SHIFT = 1.5 * 2**23
"""Adding it rounds a small float32 to a whole number, which is then the sum's low bits."""
LN2_HIGH = 0.693359375
"""So few bits of log(2) that a product with an exponent is exact."""


def polynomial(x: "Number", coefficients: Sequence[float]) -> "Number":
    """The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.times_plus(x, coefficient)
    return total


def exp(x: "Number") -> "Number":
    """Relative error below 4e-7. Results below 3e-38 are 0, since subnormal numbers are slow."""
    lowest, bounded = -86.5, x.at_least(-86.5).at_most(89)
    shifted = bounded.times_plus(1 / log(2), ROUNDING_SHIFT)
    exponent = shifted - ROUNDING_SHIFT
    rest = exponent.times_plus(LN2_HIGH - log(2), exponent.times_plus(-LN2_HIGH, bounded))
    # Twice the series times half the power, because 2**128 itself is not a float32.
    half_power = ((shifted.bits_as(INT32) + 126) << 23).bits_as(FLOAT32)
    result = polynomial(rest, [2 / factorial(n) for n in range(7)]) * half_power
    return (x < lowest).choose(x.like(0), result)


def logistic(x: "Number") -> "Number":
    """Relative error below 6e-7, for results above 3e-38."""
    return 1 / (exp(-x) + 1)


def tanh(x: "Number") -> "Number":
    """Relative error below 1e-6."""
    size = x.intrinsic("fabs")
    near = x * polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    far = (1 - 2 / (exp(size + size) + 1)).intrinsic("copysign", x)
    return (size < 0.3).choose(near, far)


def erf(x: "Number") -> "Number":
    """Absolute error below 7e-7. Away from 0 it is formula 7.1.26 of Abramowitz and Stegun."""
    size, square = x.intrinsic("fabs"), x * x
    near = x * polynomial(square, [2 / sqrt(pi) * term for term in (1, -1 / 3, 1 / 10)])
    t = 1 / size.times_plus(0.3275911, 1)
    tail = t * polynomial(t, [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    return (size < 0.1).choose(near, (1 - tail * exp(-square)).intrinsic("copysign", x))


def maximum(a: "Number", b: "Number") -> "Number":
    return _spread_nan(a.at_least(b), b)


def minimum(a: "Number", b: "Number") -> "Number":
    return _spread_nan(a.at_most(b), b)


def _clip(x: "Number", low: "Number", high: "Number") -> "Number":
    return _spread_nan(x.at_least(low).at_most(high), low, high)


def _spread_nan(result: "Number", first: "Number", second: "Number | None" = None) -> "Number":
    """NaN wherever a bound is. For fixed bounds, all but one `or` moves out of the loop."""
    if result.dtype.kind != "f":
        return result
    is_nan = (
        first.differs(first) if second is None else first.differs(first) | second.differs(second)
    )
    bits = np.dtype(f"i{result.dtype.itemsize}")
    return (result.bits_as(bits) | -is_nan.to(bits)).bits_as(result.dtype)


def _abs(x: "Number") -> "Number":
    return x.intrinsic("fabs") if x.dtype.kind == "f" else (x < 0).choose(-x, x)


class NativeFunction(NamedTuple):
    emit: Callable[..., "Number"]
    float32_only: bool = False


FUNCTIONS: dict[str, NativeFunction] = {
    "cast": NativeFunction(lambda x: x),
    "where": NativeFunction(lambda condition, yes, no: condition.choose(yes, no)),
    "add": NativeFunction(lambda a, b: a + b),
    "subtract": NativeFunction(lambda a, b: a - b),
    "multiply": NativeFunction(lambda a, b: a * b),
    "divide": NativeFunction(lambda a, b: a / b),
    "maximum": NativeFunction(maximum),
    "minimum": NativeFunction(minimum),
    "negative": NativeFunction(lambda x: -x),
    "abs": NativeFunction(_abs),
    "relu": NativeFunction(lambda x: x.at_least(0)),
    "clip": NativeFunction(_clip),
    "sqrt": NativeFunction(lambda x: x.intrinsic("sqrt")),
    "round": NativeFunction(lambda x: x.intrinsic("rint")),
    "floor": NativeFunction(lambda x: x.intrinsic("floor")),
    "ceil": NativeFunction(lambda x: x.intrinsic("ceil")),
    "and": NativeFunction(lambda a, b: a & b),
    "or": NativeFunction(lambda a, b: a | b),
    "xor": NativeFunction(lambda a, b: a ^ b),
    "not": NativeFunction(lambda x: ~x),
    "less": NativeFunction(lambda a, b: a < b),
    "less_equal": NativeFunction(lambda a, b: a <= b),
    "equal": NativeFunction(lambda a, b: a.equals(b)),
    "exp": NativeFunction(exp, float32_only=True),
    "logistic": NativeFunction(logistic, float32_only=True),
    "tanh": NativeFunction(tanh, float32_only=True),
    "erf": NativeFunction(erf, float32_only=True),
}

IDENTITIES = {"sum": 0, "max": -inf, "min": inf}
COMBINERS = {"sum": FUNCTIONS["add"].emit, "max": maximum, "min": minimum}


def supports(program: Program, inputs: Sequence[DType]) -> bool:
    return TYPES.issuperset(inputs) and all(
        step.function in FUNCTIONS
        and step.dtype in TYPES
        and (step.dtype == FLOAT32 or not FUNCTIONS[step.function].float32_only)
        for step in program
    )


def run(program: Program, inputs: Sequence["Number"]) -> "Number":
    """The program's result; for an empty program, its first input."""
    slots = list(inputs)
    for step in program:
        result = FUNCTIONS[step.function].emit(*(slots[slot] for slot in step.slots))
        slots.append(result.to(step.dtype))
    return slots[-1] if program else slots[0]
