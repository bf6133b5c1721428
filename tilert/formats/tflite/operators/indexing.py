"""Operators that pick cells by position."""

from math import ceil, inf
from typing import Any

import numpy as np

from tilert.dtypes import INT64, kind
from tilert.formats.tflite.registry import OpContext, Sees, imports
from tilert.graph.core import Value
from tilert.lowering import compose, functions, indexing
from tilert.model import any_size
from tilert.ops.base import common_type, require
from tilert.ops.indexing import Range
from tilert.region import ceil_div
from tilert.sizes import length, sliced_range


@imports("SLICE", sees=Sees.CELLS)
def slice_by_size(context: OpContext, x: Value, begin: Value, size: Value) -> Value:
    require(begin.shape == size.shape == (x.rank,), f"it needs {x.rank} starts and sizes")
    cuts = {}
    stored_starts, stored_sizes = (any_size.stored(numbers, x.rank) for numbers in (begin, size))
    for axis, (start, count) in enumerate(zip(*context.integers(begin, size), strict=True)):
        is_stored = stored_starts[axis], stored_starts[axis] and stored_sizes[axis]
        cut = any_size.crop(
            x, axis, slice(start, None if count == -1 else start + count), is_stored
        )
        stop = x.shape[axis] if cut.stop is None else cut.stop
        require(0 <= start <= stop <= x.shape[axis], f"axis {axis} has no cells {start} to {stop}")
        cuts[axis] = slice(start, stop)
    return compose.sliced(x, cuts)


@imports("STRIDED_SLICE", sees=Sees.CELLS)
def strided_slice(
    context: OpContext,
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_mask: int = 0,
    offset: bool = False,
) -> Value:
    """NumPy's basic indexing. Bit n of a mask says what the nth index is."""
    require(begin.shape == end.shape == strides.shape, "it needs as many ends and steps as starts")
    indices = list(zip(*context.integers(begin, end, strides), strict=True))
    named = sum(not (ellipsis_mask | new_axis_mask) >> n & 1 for n in range(len(indices)))
    require(named <= x.rank and ellipsis_mask.bit_count() <= 1, "it has too many indices")
    stored = list(zip(*(any_size.stored(n, len(indices)) for n in (begin, end)), strict=True))
    cuts: dict[int, slice] = {}
    shape: list[int] = []
    axis = 0
    for n, (start, stop, step) in enumerate(indices):
        if ellipsis_mask >> n & 1:
            shape += x.shape[axis : axis + x.rank - named]
            axis += x.rank - named
        elif new_axis_mask >> n & 1:
            shape.append(1)
        else:
            extent, first = x.shape[axis], None if begin_mask >> n & 1 else start
            require(step != 0, "a step may not be 0")
            if shrink_mask >> n & 1:
                index = first or 0
                any_size.crop(x, axis, slice(index, None), stored[n])
                require(-extent <= index < extent, f"axis {axis} has no cell {index}")
                cuts[axis] = slice(index, index + 1 or None)
            else:
                stop += sliced_range(extent, slice(first, None, step)).start if offset else 0
                cut = slice(first, None if end_mask >> n & 1 else stop, step)
                cuts[axis] = any_size.crop(x, axis, cut, stored[n])
                shape.append(length(sliced_range(extent, cuts[axis])))
            axis += 1
    return compose.reshape(compose.sliced(x, cuts), [*shape, *x.shape[axis:]])


@imports("REVERSE_V2", sees=Sees.CELLS)
def reverse(context: OpContext, x: Value, axes: Value) -> Value:
    return compose.sliced(x, dict.fromkeys(context.integers(axes)[0], slice(None, None, -1)))


@imports("GATHER", sees=Sees.CELLS)
def gather(_: OpContext, x: Value, indices: Value, *, axis: int = 0, batch_dims: int = 0) -> Value:
    return indexing.gather(x, indices, axis, batch_dims + indices.rank * (batch_dims < 0))


@imports("EMBEDDING_LOOKUP", sees=Sees.CELLS)
def embedding_lookup(_: OpContext, indices: Value, table: Value) -> Value:
    return indexing.gather(table, indices)


@imports("GATHER_ND", sees=Sees.CELLS)
def gather_nd(_: OpContext, x: Value, indices: Value) -> Value:
    return indexing.gather_nd(x, indices)


@imports("SCATTER_ND", sees=Sees.STORED)
def scatter_nd(context: OpContext, indices: Value, updates: Value, shape: Value) -> Value:
    zeros = compose.full(context.graph, context.integers(shape)[0], 0, updates.dtype)
    return indexing.scatter_nd(zeros, indices, updates, "add")


@imports("DYNAMIC_UPDATE_SLICE", sees=Sees.CELLS)
def dynamic_update_slice(context: OpContext, x: Value, update: Value, starts: Value) -> Value:
    """Starts are moved, where necessary, so that the update lies inside."""
    room = [extent - size for extent, size in zip(x.shape, update.shape, strict=False)]
    fits = starts.shape == (x.rank,) == (update.rank,) and min(room, default=0) >= 0
    require(fits, "its update and starts do not fit its data")
    indices = {}
    for axis in (axis for axis, spare in enumerate(room) if spare):
        start = compose.cast(compose.sliced(starts, {0: slice(axis, axis + 1)}), INT64)
        cells = indexing.positions(context.graph, update.shape, axis)
        indices[axis] = cells + compose.clip(start, 0, room[axis])
    return indexing.put(x, indices, update) if indices else update


@imports("ONE_HOT", sees=Sees.STORED)
def one_hot(
    context: OpContext, indices: Value, depth: Value, on: Value, off: Value, *, axis: int = 0
) -> Value:
    is_hot = indexing.one_hot(compose.unsqueeze(indices, [axis]), context.integer(depth), axis)
    return functions.where(is_hot, compose.reshape(on, ()), compose.reshape(off, ()))


@imports("RANGE")
def arange(context: OpContext, start: Value, limit: Value, delta: Value) -> Value:
    scalars = [compose.reshape(x, ()) for x in (start, limit, delta)]
    is_float = kind(common_type("fi", *(x.spec for x in scalars))) == "f"
    # A count of floats is rounded in the type of the inputs.
    cells: Any = context.graph.read(*scalars) if is_float else context.integers(*scalars)
    first, last, step = (x[()] if is_float else x[0] for x in cells)
    require(step != 0, "its step may not be 0")
    with np.errstate(all="ignore"):
        count = (last - first) / step if is_float else ceil_div(last - first, step)
    require(0 <= count < inf, f"steps of {step} do not lead from {first} to {last}")
    return context.graph.add(Range(ceil(count)), scalars[0], scalars[2])
