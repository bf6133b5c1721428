"""Ranges, gathers and scatters. Negative indices count from the end of their axis."""

from collections.abc import Sequence
from math import prod

import numpy as np

from tilert.dtypes import INT64, DType, kind
from tilert.graph.constant import Literal
from tilert.graph.core import Graph, Value, elementwise
from tilert.kernels.numpy.indexing import Combiner
from tilert.lowering import compose
from tilert.ops.base import replace_at, require
from tilert.ops.indexing import Gather, Range, Scatter


def arange(graph: Graph, size: int, dtype: DType = INT64) -> Value:
    return graph.add(Range(size), graph.constant(0, dtype), graph.constant(1, dtype))


def positions(graph: Graph, shape: Sequence[int], axis: int, dtype: DType = INT64) -> Value:
    """Returns each cell's position along `axis`, shaped to broadcast against `shape`."""
    axis = compose.axis_of(axis, len(shape))
    sizes = [size if other == axis else 1 for other, size in enumerate(shape)]
    return compose.reshape(arange(graph, shape[axis], dtype), sizes)


def one_hot(indices: Value, classes: int, axis: int) -> Value:
    """Widens `axis`, which has size 1, to `classes` bools that are true only at the index."""
    shape = replace_at(indices.shape, compose.axis_of(axis, indices.rank), classes)
    return elementwise("equal", indices, positions(indices.graph, shape, axis, indices.dtype))


def take(x: Value, indices: dict[int, Value]) -> Value:
    """Reads `x` at the `indices` of some axes, by axis. They have its rank, and broadcast."""
    return x.graph.add(Gather(compose.axes_of(list(indices), x.rank)), x, *indices.values())


def put(
    x: Value, indices: dict[int, Value], updates: Value, combiner: Combiner = "replace"
) -> Value:
    """Returns `x` with `updates` written where `take` would read them."""
    op = Scatter(compose.axes_of(list(indices), x.rank), combiner)
    return x.graph.add(op, x, updates, *indices.values())


def gather(x: Value, indices: Value, axis: int = 0, batch_axes: int = 0) -> Value:
    """As `numpy.take`, but `x` and `indices` share their first `batch_axes` axes."""
    axis = compose.axis_of(axis, x.rank)
    shared = 0 <= batch_axes <= axis and x.shape[:batch_axes] == indices.shape[:batch_axes]
    require(shared, f"its data and indices do not share {batch_axes} batch axes")
    before, picks, after = x.shape[:axis], indices.shape[batch_axes:], x.shape[axis + 1 :]
    if not batch_axes and (cut := _as_slice(indices, x.shape[axis])):
        picked = compose.sliced(x, {axis: cut})
    else:
        middle = picks or (1,)
        x = compose.unsqueeze(x, range(axis + 1, axis + len(middle)))
        sizes = (*before[:batch_axes], *[1] * (axis - batch_axes), *middle, *[1] * len(after))
        picked = take(x, {axis: compose.reshape(indices, sizes)})
    return compose.reshape(picked, (*before, *picks, *after))


def gather_elements(x: Value, indices: Value, axis: int) -> Value:
    """As `numpy.take_along_axis`, but along other axes `indices` may stop short of `x`."""
    axis = compose.axis_of(axis, x.rank)
    others = {other: size for other, size in enumerate(indices.shape) if other != axis}
    fits = x.rank == indices.rank and all(size <= x.shape[other] for other, size in others.items())
    require(fits, "its indices do not fit in its data")
    return take(compose.sliced(x, {a: slice(size) for a, size in others.items()}), {axis: indices})


def gather_nd(x: Value, indices: Value, batch_axes: int = 0) -> Value:
    """Reads `x` at each row of `indices`, which addresses the axes after the shared batch axes."""
    batch = x.shape[:batch_axes]
    shared = 0 <= batch_axes < indices.rank and batch == indices.shape[:batch_axes]
    require(shared, f"its data and indices do not share {batch_axes} batch axes")
    *picks, depth = indices.shape[batch_axes:]
    require(0 < depth <= x.rank - batch_axes, f"its data cannot be addressed by {depth} indices")
    end = batch_axes + depth
    after, spare = x.shape[end:], max(0, depth - len(picks))
    x = compose.unsqueeze(x, range(end, batch_axes + len(picks)))
    columns = _columns(indices, (*batch, *picks, *[1] * (spare + len(after))))
    picked = take(x, dict(enumerate(columns, batch_axes)))
    return compose.reshape(picked, (*batch, *picks, *after))


def scatter_nd(x: Value, indices: Value, updates: Value, combiner: Combiner = "replace") -> Value:
    """Writes `updates` at each row of `indices`, which addresses the first axes of `x`."""
    require(indices.rank > 0, "its indices may not be a scalar")
    *picks, depth = indices.shape
    require(depth <= x.rank, f"its data cannot be addressed by {depth} indices")
    expected = (*picks, *x.shape[depth:])
    require(updates.shape == expected, f"its updates must have shape {expected}")
    if depth == 0:
        zeros = compose.full(x.graph, (*picks, 1), 0, INT64)
        return compose.squeeze(scatter_nd(compose.unsqueeze(x, [0]), zeros, updates, combiner), [0])
    grid = [size for size in picks if size != 1]
    rows = (*(grid if len(grid) <= depth else [prod(grid)]), *[1] * x.rank)[: x.rank]
    updates = compose.reshape(updates, rows[:depth] + x.shape[depth:])
    return put(x, dict(enumerate(_columns(indices, rows))), updates, combiner)


def _columns(indices: Value, shape: Sequence[int]) -> list[Value]:
    columns = compose.split_evenly(indices, indices.shape[-1], -1)
    return [compose.reshape(column, shape) for column in columns]


def _as_slice(indices: Value, extent: int) -> slice | None:
    """Returns the slice that picks the same cells, if the indices are literal and evenly spaced."""
    if not isinstance(indices.constant, Literal) or kind(indices.dtype) not in "iu":
        return None
    cells = indices.constant.array().reshape(-1)
    if not cells.size:
        return None
    for index in (int(cells.min()), int(cells.max())):
        inside = -extent <= index < extent
        require(inside, f"index {index} is out of range for an axis of size {extent}")
    if cells.min() < 0 <= cells.max():
        cells = cells.astype(INT64) % extent
    first, last = int(cells[0]), int(cells[-1])
    step = int(cells[1]) - first if cells.size > 1 else 1
    if step == 0 or np.any(np.diff(cells.astype(INT64)) != step):
        return None
    return slice(first, last + step if (last + step < 0) == (last < 0) else None, step)
