"""Emits the elementwise functions, on vectors.

The functions that networks spend time in have fast formulas for float32 here, with their error
bounds against the exact result. All others, and all of float64, are those of `kernels/elementary`.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import factorial, inf, pi, sqrt
from operator import or_

import numpy as np

from tilert.dtypes import FLOAT32, FLOAT64, INT32, DType, is_half
from tilert.jit.values import Number
from tilert.kernels import elementary
from tilert.kernels.elementary import exponentials
from tilert.kernels.elementary.exponentials import LN2, split_normal, with_limits_of_log
from tilert.kernels.elementary.trigonometry import turn_digits
from tilert.kernels.instructions import Program

TYPES = frozenset(map(np.dtype, "?bBhHiIqQfd"))
"""The types that native kernels compute in: bool, 8- to 64-bit integers, float32 and float64."""

ROUNDING_SHIFT = 1.5 * 2**23
"""Adding this rounds a small float32 to a whole number, and leaves it in the sum's low bits.

Floats of this size are exactly 1 apart.
"""
LN2_HIGH = 0.693359375
"""The leading bits of log(2): so few that their product with any exponent is exact."""


def polynomial(x: Number, coefficients: Sequence[float]) -> Number:
    """Evaluates a polynomial by Horner's rule. The constant term is the first coefficient."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def exp(x: Number) -> Number:
    """e**x, with a relative error below 4e-7.

    It splits x into exponent * log(2) + rest, and multiplies 2**exponent by a Taylor series of the
    rest. Results below 3e-38 become 0, since subnormal numbers are slow.
    """
    lowest, bounded = -86.5, x.at_least(-86.5).at_most(89)
    shifted = bounded.fma(1 / LN2, ROUNDING_SHIFT)
    exponent = shifted - ROUNDING_SHIFT
    rest = exponent.fma(LN2_HIGH - LN2, exponent.fma(-LN2_HIGH, bounded))
    # The series is doubled and the power halved, because 2**128 itself is not a float32.
    half_power = ((shifted.bits_as(INT32) + 126) << 23).bits_as(FLOAT32)
    result = polynomial(rest, [2 / factorial(n) for n in range(7)]) * half_power
    return (x < lowest).choose(x.like(0), result)


def logistic(x: Number) -> Number:
    """1 / (1 + e**-x), with a relative error below 6e-7 for results above 3e-38."""
    return 1 / (exp(-x) + 1)


def tanh(x: Number) -> Number:
    """The hyperbolic tangent, with a relative error below 1e-6. Near 0 it is a Taylor series."""
    size = x.intrinsic("fabs")
    near = x * polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    far = (1 - 2 / (exp(size + size) + 1)).intrinsic("copysign", x)
    return (size < 0.3).choose(near, far)


def erf(x: Number) -> Number:
    """The error function, with an absolute error below 7e-7.

    Near 0 it is a Taylor series, and elsewhere formula 7.1.26 of Abramowitz and Stegun.
    """
    size, square = x.intrinsic("fabs"), x * x
    near = x * polynomial(square, [2 / sqrt(pi) * term for term in (1, -1 / 3, 1 / 10)])
    t = 1 / size.fma(0.3275911, 1)
    tail = t * polynomial(t, [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    return (size < 0.1).choose(near, (1 - tail * exp(-square)).intrinsic("copysign", x))


def sin(x: Number) -> Number:
    """The sine, with an absolute error below 4e-8 for any float32, however large."""
    turns = _turns(x)
    mirrored = turns.like(0.5).intrinsic("copysign", turns) - turns
    return x.equals(0).choose(x, _sine((_abs(turns) > 0.25).choose(mirrored, turns)))


def cos(x: Number) -> Number:
    """The cosine, as exact as `sin`."""
    return _sine(0.25 - _abs(_turns(x)))


def _turns(x: Number) -> Number:
    """An angle less its nearest whole turn, as a float64 from -0.5 to 0.5.

    A float32 times 29 bits of 1 / (2 pi) is exact in float64, and so is its distance from the
    nearest whole number. Seven such digits reach below the last digit of the largest float32.
    """
    wide = x.to(FLOAT64)
    turns = wide.like(0)
    for place, digit in enumerate(turn_digits(29, 7), 1):
        product = wide * (digit * 2.0 ** (-29 * place))
        turns += product - product.intrinsic("rint")
    return turns - turns.intrinsic("rint")


def _sine(turns: Number) -> Number:
    """The sine of at most a quarter turn, by its Taylor series."""
    angle = turns * (2 * pi)
    series = [(-1) ** n / factorial(2 * n + 1) for n in range(7)]
    return (angle * polynomial(angle * angle, series)).to(FLOAT32)


def logarithm(x: Number) -> Number:
    """The natural logarithm, with a relative error below 1e-7.

    It is worked out in float64, where no float32 is subnormal.
    """
    exponent, fraction = split_normal(x.to(FLOAT64))
    ratio = fraction / (fraction + 2)
    series = ratio * polynomial(ratio * ratio, [2 / n for n in range(1, 12, 2)])
    return with_limits_of_log(exponent.fma(LN2, series).to(FLOAT32), x)


def log1p(x: Number) -> Number:
    """log(1 + x), with a relative error below 3e-7."""
    return exponentials.log1p(x, logarithm)


FAST_FLOAT32: dict[str, Callable[..., Number]] = {
    "exp": exp,
    "logistic": logistic,
    "tanh": tanh,
    "erf": erf,
    "sin": sin,
    "cos": cos,
    "log": logarithm,
    "log1p": log1p,
}


def _elementary(name: str, *arguments: Number) -> Number:
    dtype = arguments[0].dtype
    if dtype == FLOAT32 and name in FAST_FLOAT32:
        return FAST_FLOAT32[name](*arguments)
    return elementary.FUNCTIONS[name](*(x.to(FLOAT64) for x in arguments)).to(dtype)


def maximum(a: Number, b: Number) -> Number:
    return _spread_nan(a.at_least(b), b)


def minimum(a: Number, b: Number) -> Number:
    return _spread_nan(a.at_most(b), b)


def _clip(x: Number, low: Number, high: Number) -> Number:
    return _spread_nan(x.at_least(low).at_most(high), low, high)


def _spread_nan(result: Number, *bounds: Number) -> Number:
    """`result`, with NaN wherever one of `bounds` is NaN, as in NumPy.

    If the bounds do not change in a loop, LLVM moves all but one `or` out of it.
    """
    if result.dtype.kind != "f":
        return result
    is_nan = reduce(or_, (bound.differs(bound) for bound in bounds))
    bits = np.dtype(f"i{result.dtype.itemsize}")
    return (result.bits_as(bits) | -is_nan.to(bits)).bits_as(result.dtype)


def _abs(x: Number) -> Number:
    return x.intrinsic("fabs") if x.dtype.kind == "f" else (x < 0).choose(-x, x)


def _shift_right(x: Number, count: Number) -> Number:
    """As in NumPy, a count that is negative or as large as the type leaves only the sign."""
    last = 8 * x.dtype.itemsize - 1
    return count.within(count.like(last + 1)).choose(x >> (count & last), x >> last >> 1)


FUNCTIONS: dict[str, Callable[..., Number]] = {
    "cast": lambda x: x,
    "convert": lambda x: x,
    "where": lambda condition, yes, no: condition.choose(yes, no),
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "maximum": maximum,
    "minimum": minimum,
    "negative": lambda x: -x,
    "abs": _abs,
    "relu": lambda x: x.at_least(0),
    "clip": _clip,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "round": lambda x: x.intrinsic("rint"),
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
    "shift_right": _shift_right,
    "not": lambda x: ~x,
    "less": lambda a, b: a < b,
    "less_equal": lambda a, b: a <= b,
    "equal": lambda a, b: a.equals(b),
    "erf": erf,
    **{name: partial(_elementary, name) for name in elementary.FUNCTIONS},
}
"""The generator of each function. A cast does nothing, since `run` converts every result."""
ONLY_FOR = {"erf": [FLOAT32], "power": [FLOAT32, FLOAT64]}
"""The types of the functions that are not native for every type that they take."""
TAKE_HALVES = frozenset({"cast", "convert", "where"})
"""The functions that do no arithmetic, and so also take and give float16 and bfloat16."""

IDENTITIES = {"sum": 0, "max": -inf, "min": inf}
"""For each way of combining cells, the value that changes nothing."""
COMBINERS = {"sum": FUNCTIONS["add"], "max": maximum, "min": minimum}
"""For each way of combining cells, the generator that combines two."""


def supports(program: Program, inputs: Sequence[DType]) -> bool:
    """Whether `run` can emit `program`, given the type of each slot that it starts with."""
    types = [*inputs, *(instruction.dtype for instruction in program)]
    return all(dtype in TYPES or is_half(dtype) for dtype in types) and all(
        function in FUNCTIONS
        and dtype in ONLY_FOR.get(function, [dtype])
        and (function in TAKE_HALVES or not any(is_half(types[slot]) for slot in slots))
        for function, slots, dtype in program
    )


def run(program: Program, inputs: Sequence[Number]) -> Number:
    """Emits `program` and returns its result, or the first input if the program is empty."""
    slots = list(inputs)
    for instruction in program:
        result = FUNCTIONS[instruction.function](*(slots[slot] for slot in instruction.slots))
        slots.append(result.to(instruction.dtype))
    return slots[-1] if program else slots[0]
