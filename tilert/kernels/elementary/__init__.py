"""The elementary functions in float64, with the same bits on every machine.

A platform's maths library may round as it likes, so neither constants nor native kernels call one.
These formulas use only +, -, *, /, the square root and operations on bits, and fuse no product with
a sum. They run as generated code or, through `ArrayNumber`, on NumPy arrays, to the same bits.

A result is within 4 units in the last place; a power that is close to overflow, within 32. Zeros,
infinities and NaN are treated as in C.
"""

from collections.abc import Callable

from tilert.jit.values import Number
from tilert.kernels.elementary import exponentials, trigonometry

FUNCTIONS: dict[str, Callable[..., Number]] = {
    "exp": exponentials.exp,
    "expm1": exponentials.expm1,
    "log": exponentials.log,
    "log1p": exponentials.log1p,
    "logistic": exponentials.logistic,
    "power": exponentials.power,
    "sinh": exponentials.sinh,
    "cosh": exponentials.cosh,
    "tanh": exponentials.tanh,
    "asinh": exponentials.asinh,
    "acosh": exponentials.acosh,
    "atanh": exponentials.atanh,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": trigonometry.tan,
    "asin": trigonometry.asin,
    "acos": trigonometry.acos,
    "atan": trigonometry.atan,
    "atan2": trigonometry.atan2,
}
"""The functions, by the names of elementwise instructions."""
