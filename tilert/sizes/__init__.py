"""Sizes that are formulas, so that one trace and one plan serve many input shapes.

A free size is a `Size`: its value at the shape being traced, and a formula over the inputs' sizes.
It stands wherever an int does. Whatever the code learns about it is recorded as a guard, and the
result holds for every shape that passes the guards:

    code, with n = 10      gives            and records
    n * 4 + 1              the size 4n + 1
    n * 4 // 2 == n + n    True             nothing, since both are 2n
    n < 512                True             n <= 511
    range(n), hash(n)      as for 10        n == 10

The last row pins the size. So code that knows nothing of formulas costs a new trace for each shape,
but never a wrong answer. The functions here do what `int`, `min` or `range` do, without a pin.
"""

from tilert.sizes.containers import formula_key, holds_sizes, map_sizes
from tilert.sizes.evaluation import Evaluator
from tilert.sizes.ranges import cell_range, length, sliced_range
from tilert.sizes.size import (
    Size,
    applied,
    as_size,
    current,
    is_free,
    largest,
    lcm,
    maximum,
    minimum,
    nominal,
)
from tilert.sizes.tracker import SizeTracker

__all__ = [
    "Evaluator",
    "Size",
    "SizeTracker",
    "applied",
    "as_size",
    "cell_range",
    "current",
    "formula_key",
    "holds_sizes",
    "is_free",
    "largest",
    "lcm",
    "length",
    "map_sizes",
    "maximum",
    "minimum",
    "nominal",
    "sliced_range",
]
