"""NumPy kernels that read whole rows of a tensor: reductions, softmax and running totals.

They all work on dense copies of the rows, because NumPy's order of summation follows the memory
layout, and a row's result must not depend on which other rows share its tile.
"""

from collections.abc import Callable
from math import prod

import numpy as np

from tilert.dtypes import FLOAT64, DType, extremes, kind, working_type
from tilert.region import Array, Shape


def dense_rows(x: Array, axes: Shape, dtype: DType) -> Array:
    """A dense copy of `x`, with `axes` merged into one last axis."""
    moved = np.moveaxis(x, axes, range(x.ndim - len(axes), x.ndim))
    kept = moved.shape[: x.ndim - len(axes)]
    return moved.astype(dtype, order="C").reshape(*kept, prod(x.shape[axis] for axis in axes))


REDUCERS: dict[str, Callable[[Array], Array]] = {
    "sum": lambda x: x.sum(-1),
    "mean": lambda x: x.sum(-1) / x.shape[-1],
    "prod": lambda x: x.prod(-1),
    "max": lambda x: x.max(-1, initial=extremes(x.dtype)[0]),
    "min": lambda x: x.min(-1, initial=extremes(x.dtype)[1]),
}
"""For each reduction, the function that reduces an array's last axis."""


def reduce(out: Array, x: Array, axes: Shape, reducer: str) -> None:
    wide = working_type(x.dtype) if reducer in ("max", "min") else _accumulator(x.dtype)
    out[...] = np.reshape(REDUCERS[reducer](dense_rows(x, axes, wide)), out.shape)


def reduce_blocks(out: Array, x: Array, block: Shape, reducer: str) -> None:
    """Reduces each block of `x` to a cell. Partial blocks are padded with a neutral value."""
    neutral = 0 if reducer == "sum" else extremes(x.dtype)[reducer == "min"]
    wide = FLOAT64 if kind(x.dtype) == "f" else x.dtype
    full = np.full(
        [count * size for count, size in zip(out.shape, block, strict=True)], neutral, wide
    )
    full[tuple(map(slice, x.shape))] = x
    split = full.reshape([n for pair in zip(out.shape, block, strict=True) for n in pair])
    reduce(out, split, tuple(range(1, split.ndim, 2)), reducer)


def softmax(out: Array, x: Array, axis: int, exp: Callable[..., object] = np.exp) -> None:
    values = dense_rows(x, (axis,), working_type(x.dtype))
    values -= values.max(-1, keepdims=True)
    exp(values.reshape(-1), out=values.reshape(-1))
    values /= values.sum(-1, keepdims=True)
    out[...] = np.moveaxis(values, -1, axis)


def arg_extreme(out: Array, x: Array, axis: int, *, largest: bool, last: bool) -> None:
    """Finds the index of the largest or smallest value in each row: its first, or its `last`."""
    values = dense_rows(np.flip(x, axis) if last else x, (axis,), working_type(x.dtype))
    found = values.argmax(-1) if largest else values.argmin(-1)
    out[...] = np.expand_dims(x.shape[axis] - 1 - found if last else found, axis)


RUNNING: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "logsumexp": np.logaddexp}
"""For each kind of running total, the function that takes in one more cell."""


def accumulate(out: Array, x: Array, axis: int, reducer: str, *, exclusive: bool) -> None:
    """Computes running totals along `axis`. An `exclusive` total leaves its own cell out."""
    function, out = RUNNING[reducer], np.moveaxis(out, axis, -1)
    totals = function.accumulate(dense_rows(x, (axis,), _accumulator(x.dtype)), -1)
    if exclusive:
        out[..., 0] = function.identity
        out[..., 1:] = totals[..., :-1]
    else:
        out[...] = totals


def _accumulator(dtype: DType) -> DType:
    return FLOAT64 if kind(dtype) == "f" else dtype
