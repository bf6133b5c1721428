"""The error function, which NumPy lacks.

It is a Taylor polynomial around the nearest point of a grid, and is within 3 units in the last
place in float32 and in float64. Only correctly rounded operations touch the argument.
"""

import math
from functools import cache

import numpy as np

from tilert.dtypes import FLOAT32, DType
from tilert.region import Array

POINTS_PER_UNIT = 256
"""The grid points between two whole numbers.

It is a power of two, so that the distance to the nearest point is computed exactly.
"""
LIMIT = 6
"""The end of the grid. From this argument on, erf rounds to 1 in float64."""


def erf(x: Array, *, out: Array) -> None:
    size = np.minimum(np.abs(x), LIMIT)
    # `fmin` gives a NaN a grid point too. The NaN itself stays in `offset`.
    nearest = np.rint(np.fmin(size, LIMIT) * POINTS_PER_UNIT)
    offset, points = size - nearest / POINTS_PER_UNIT, nearest.astype(np.intp)
    highest, *others = _coefficients(x.dtype)[::-1]
    total = highest.take(points)
    for coefficient in others:
        total *= offset
        total += coefficient.take(points)
    np.copysign(total, x, out=out)


@cache
def _coefficients(dtype: DType) -> Array:
    """The Taylor coefficients: a row for each power, and a column for each grid point."""
    # An offset is at most 2**-9, so the first term left out is below 2**-36 for float32,
    # and below 2**-63 for float64.
    degree = 3 if dtype == FLOAT32 else 6
    grid = np.arange(LIMIT * POINTS_PER_UNIT + 1) / POINTS_PER_UNIT
    slope = np.array([2 / math.sqrt(math.pi) * math.exp(-x * x) for x in grid])
    rows = [np.array([math.erf(x) for x in grid]), slope]
    # The higher coefficients follow from the equation y'' = -2 x y', which erf satisfies.
    for n in range(1, degree):
        rows.append(-2 * (n * grid * rows[n] + (n - 1) * rows[n - 1]) / (n * (n + 1)))
    return np.array(rows, dtype)
