"""The error function, which NumPy lacks.

It is a Taylor polynomial around the nearest point of a grid, and is within 3 units in the last
place in float32 and in float64. It uses only correctly rounded operations, and no maths library, so
it gives the same bits on every machine.
"""

from decimal import Context, Decimal, localcontext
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
SLOPE_AT_ZERO = "1.128379167095512573896158903121545171688"
"""2 / sqrt(pi)."""
TABLE_DEGREE = 10
"""The degree of the Taylor polynomial that steps from one grid point to the next."""


def erf(x: Array, *, out: Array) -> None:
    x, out = np.atleast_1d(x, out)  # NumPy 1 would do a scalar's arithmetic in float64.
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
    return _table()[: degree + 1].astype(dtype)


@cache
def _table() -> Array:
    """Solves y'' = -2 x y', which erf satisfies, from each point to the next, in 30 digits."""
    columns = []
    with localcontext(Context(prec=30)):
        value, slope, step = Decimal(0), Decimal(SLOPE_AT_ZERO), Decimal(1) / POINTS_PER_UNIT
        for point in range(LIMIT * POINTS_PER_UNIT + 1):
            x, terms = point * step, [value, slope]
            for n in range(1, TABLE_DEGREE):
                terms.append(-2 * (n * x * terms[n] + (n - 1) * terms[n - 1]) / (n * (n + 1)))
            columns.append(terms)
            value = slope = Decimal(0)
            for term in reversed(terms):
                value, slope = value * step + term, slope * step + value
    return np.array(columns, np.float64).T.copy()
