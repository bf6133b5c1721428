"""The definitions of the elementwise functions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilert.ops.elementwise import Elementwise
from tilert.reference.define import define
from tilert.region import Array


def _power(base: Array, exponent: Array) -> Any:
    if base.dtype.kind == "f":
        return base**exponent
    fractions = np.trunc(base.astype(float) ** exponent)
    whole = base ** np.maximum(exponent, 0)
    return np.where(exponent < 0, np.where(base == 0, 0, fractions).astype(base.dtype), whole)


FORMULAS: dict[str, Callable[..., Any]] = {
    "cast": lambda x: x,
    "convert": lambda x: x,
    "where": np.where,
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "maximum": lambda a, b: np.where((a > b) | (a != a), a, b),
    "minimum": lambda a, b: np.where((a < b) | (a != a), a, b),
    "negative": lambda x: -x,
    "abs": lambda x: np.where(x < 0, -x, x),
    "relu": lambda x: np.where(x < 0, 0, x),
    "clip": lambda x, low, high: FORMULAS["minimum"](FORMULAS["maximum"](x, low), high),
    "sqrt": np.sqrt,
    "round": np.round,
    "floor": np.floor,
    "ceil": np.ceil,
    "sign": lambda x: np.where(x != x, x, (x > 0).astype(int) - (x < 0)),
    "floor_divide": lambda a, b: a // b,
    "mod": lambda a, b: a % b,
    "fmod": np.fmod,
    "power": _power,
    "erf": np.vectorize(math.erf, [float]),
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "tanh": np.tanh,
    "logistic": lambda x: np.exp(-np.logaddexp(0, -x)),
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
    "not": lambda x: ~x,
    "shift_left": lambda a, b: a << b,
    "shift_right": lambda a, b: a >> b,
    "less": lambda a, b: a < b,
    "less_equal": lambda a, b: a <= b,
    "equal": lambda a, b: a == b,
}


@define.register
def _(op: Elementwise, *inputs: Array) -> Any:
    # Only passes make longer programs, and the reference runs before them.
    (step,) = op.program
    return FORMULAS[step.function](*(inputs[slot] for slot in step.slots))
