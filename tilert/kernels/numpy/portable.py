"""NumPy kernels whose bits are the same on every machine, for computing constants.

The usual NumPy kernels are faster, but leave their rounding to BLAS and the platform's maths
library.
"""

from collections.abc import Callable
from itertools import product

import numpy as np

from tilert.dtypes import FLOAT32, FLOAT64, kind
from tilert.jit.values import Number
from tilert.kernels.array_numbers import ArrayNumber, cells_of
from tilert.region import Array

CHUNK_CELLS = 1 << 13
"""The cells that go through a formula together, so that its many temporaries stay in cache."""
BLOCK_CELLS = 1 << 18
"""About how many cells of a matrix, or terms of its sums, are held as float64 at once."""
FEWEST_LINES, MOST_LINES = 32, 256
"""The rows and the columns in a block of a product, for the longest sums and for short ones."""


def on_arrays(formula: Callable[..., Number]) -> Callable[..., None]:
    """Makes an elementwise kernel, for dense arrays with one axis, of a formula for Numbers."""

    def apply(*arguments: Array, out: Array) -> None:
        for start in range(0, len(out), CHUNK_CELLS):
            chunk = slice(start, start + CHUNK_CELLS)
            out[chunk] = cells_of(formula(*[ArrayNumber(x[chunk]) for x in arguments]))

    return apply


def matmul(a: Array, b: Array, out: Array) -> None:
    """A matrix product, each of whose sums is what `_ordered_sums` gives, rounded to `out`'s type.

    That is slow, so BLAS estimates the sums in float64 first. If both ends of an estimate's range
    of error round to one float32, the ordered sum must round to it too. Only the few sums that lie
    too close to the middle of two float32 values are then done in order.
    """
    if kind(out.dtype) != "f":
        np.matmul(a, b, out=out)
        return
    step = min(max(BLOCK_CELLS // max(a.shape[-1], 1), FEWEST_LINES), MOST_LINES)
    for top, left in product(range(0, out.shape[-2], step), range(0, out.shape[-1], step)):
        rows, columns = slice(top, top + step), slice(left, left + step)
        wide = a[..., rows, :].astype(FLOAT64), b[..., columns].astype(FLOAT64)
        _multiply_block(*wide, out[..., rows, columns])


def _multiply_block(a: Array, b: Array, out: Array) -> None:
    sums, depth = np.empty(out.shape, FLOAT64 if out.dtype == FLOAT64 else FLOAT32), a.shape[-1]
    is_doubtful = np.ones(out.shape, bool)
    if sums.dtype == FLOAT32:
        # In any order, a float64 sum of n exact terms errs by at most n * 2**-53 of their sizes.
        margin = np.abs(a) @ np.abs(b) * ((depth + 1) * 2.0**-52)
        estimate = a @ b
        # Both ends are found in place, so that only two arrays of float64 exist at once.
        np.subtract(estimate, margin, out=sums)
        estimate += margin
        del margin
        is_doubtful = sums != estimate.astype(FLOAT32)
    rows, columns = (
        np.broadcast_to(x, out.shape[:-2] + x.shape[-2:]) for x in (a, b.swapaxes(-1, -2))
    )
    doubtful, step = np.flatnonzero(is_doubtful), BLOCK_CELLS // max(depth, 1) + 1
    for start in range(0, len(doubtful), step):
        *batch, row, column = places = np.unravel_index(doubtful[start : start + step], out.shape)
        sums[places] = _ordered_sums(rows[*batch, row] * columns[*batch, column])
    # Adding 0 turns -0 into 0, since the comparison above does not tell them apart.
    out[...] = sums + 0


def _ordered_sums(terms: Array) -> Array:
    """Sums each row, by adding its second half to its first again and again."""
    while (count := terms.shape[-1]) > 1:
        terms[:, : count // 2] += terms[:, count - count // 2 :]
        terms = terms[:, : count - count // 2]
    totals: Array = terms.sum(-1)
    return totals
