"""Makes gathers and scatters local, where their indices follow from positions alone.

Exporters write `x[2:5] = u` as a scatter over a grid of ranges. That becomes
`where(2 <= positions < 5, u padded to the length of x, x)`, so the grid is never made. Other
indices that keep near a line give their operator a Band, and so a footprint on the indexed axis.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from tilert.dtypes import BOOL
from tilert.graph.core import Graph, Value, ancestors, depends_on_data, elementwise
from tilert.graph.free_sizes import fix_sizes
from tilert.graph.size_tensors import SizeTensor
from tilert.lowering import compose
from tilert.lowering.functions import where
from tilert.lowering.indexing import positions
from tilert.lowering.padding import pad_axis
from tilert.ops.base import replace_at
from tilert.ops.indexing import Band, Gather, Scatter
from tilert.ops.movers import Expand, Reshape, Transpose
from tilert.passes.linear_bounds import MAX_READ, LinearBounds, linear_bounds
from tilert.passes.rewrite import rewrite
from tilert.region import Shape
from tilert.sizes import as_size, cell_range, holds_sizes, length

LONG_AXIS = 64
"""An indexed axis of fewer cells is simply read whole."""
LARGE_CELLS = 1 << 20
"""Inexact bounds need plain numbers. They are worth pinning all free sizes for only where the
tensor that is indexed has this many cells."""


def localise_indexing(graph: Graph) -> None:
    rewrite(graph, _scatter, only_with=Scatter)
    if graph.has_symbols and any(map(_needs_bounds, graph.computed())):
        fix_sizes(graph)
        rewrite(graph, _scatter, only_with=Scatter)
    rewrite(graph, _gather, only_with=Gather)


def _needs_bounds(value: Value) -> bool:
    if not isinstance(value.op, Gather | Scatter) or value.inputs[0].constant:
        return False
    indices = value.inputs[-len(value.op.axes) :]
    is_large = value.inputs[0].spec.size >= LARGE_CELLS
    return is_large and _varies(value) and not all(map(depends_on_data, indices))


def _varies(value: Value) -> bool:
    """Whether the shapes or the indices of a gather or a scatter depend on free sizes."""
    if not (isinstance(value.op, Gather | Scatter) and value.graph.has_symbols):
        return False
    sources = ancestors(x for x in value.inputs[-len(value.op.axes) :] if not depends_on_data(x))
    has_sizes = any(isinstance(x.constant, SizeTensor) or holds_sizes(x.op) for x in sources)
    return has_sizes or holds_sizes(value.input_specs)


def _gather(value: Value, inputs: list[Value]) -> Value | None:
    if not isinstance(op := value.op, Gather) or _varies(value):
        return None
    x, *indices = inputs
    bands = _bands(x, op.axes, indices, range(x.rank))
    return x.graph.add(replace(op, bands=bands), *inputs) if bands else None


def _scatter(value: Value, inputs: list[Value]) -> Value | None:
    if not isinstance(op := value.op, Scatter):
        return None
    x, updates, *indices = inputs
    if not updates.spec.size:
        return x
    given = dict(zip(op.axes, indices, strict=True))
    own = (given.get(a, positions(x.graph, updates.shape, a)) for a in range(x.rank))
    is_function = op.combiner == "replace" or (op.combiner != "mean" and x.dtype != BOOL)
    targets = map(partial(linear_bounds, exact=(varies := _varies(value))), own)
    if is_function and (target := _as_slice(targets, x, updates)):
        return _assigned(x, *target, updates, op.combiner)
    bands = () if varies else _bands(x, op.axes, indices, op.axes)[:1]
    return x.graph.add(replace(op, bands=bands), *inputs) if bands else None


def _bands(
    x: Value, axes: Shape, indices: Sequence[Value], along: Sequence[int]
) -> tuple[Band, ...]:
    """A Band for each of `axes` whose indices keep near a line along one of the axes `along`."""
    bands = []
    for axis, index in zip(axes, indices, strict=True):
        found = linear_bounds(index) if x.shape[axis] >= LONG_AXIS else None
        if found and 0 <= found.least <= found.greatest < x.shape[axis]:
            swings = {
                other: abs(float(found.slopes[other])) * (index.shape[other] - 1) for other in along
            }
            steepest = max(swings, key=swings.__getitem__)
            line = found.along(steepest, index.shape)
            if swings[steepest] > line.high - line.low:
                numbers = line.slopes[steepest], line.low, line.high
                bands.append(Band(axis, steepest, *map(float, numbers)))
    return tuple(bands)


def _as_slice(
    targets: Iterable[LinearBounds | None], x: Value, updates: Value
) -> tuple[list[range], list[int]] | None:
    """The slice of `x` that the updates land on, one to a cell, and their long axes in its order.

    For each axis of `x`, `targets` bounds where the updates go.
    """
    ranges, sources = [], []
    for target, extent in zip(targets, x.shape, strict=True):
        if not (target and target.is_exact):
            return None
        moving = [axis for axis, slope in enumerate(target.slopes) if slope]
        shift = extent if target.least < 0 else 0
        if len(moving) > 1 or not 0 <= target.least + shift <= target.greatest + shift < extent:
            return None
        step, count = (target.slopes[moving[0]], updates.shape[moving[0]]) if moving else (1, 1)
        ranges.append(cell_range(as_size(target.low) + shift, count, int(step)))
        sources += moving
    long = [axis for axis, size in enumerate(updates.shape) if size > 1]
    return (ranges, sources) if sorted(sources) == long else None


def _assigned(
    x: Value, ranges: list[range], sources: list[int], updates: Value, combiner: str
) -> Value:
    updates = _without_repeats(updates)
    sizes = (updates.shape[axis] for axis in sources)
    shape = [next(sizes) if length(cells) > 1 else 1 for cells in ranges]
    if sources != sorted(sources):
        updates = compose.transpose(updates, list(dict.fromkeys([*sources, *range(x.rank)])))
    updates, inside = compose.reshape(updates, shape), []
    for axis, cells in enumerate(ranges):
        if cells.step < 0:
            updates, cells = compose.sliced(updates, {axis: slice(None, None, -1)}), cells[::-1]
        if length(cells) < x.shape[axis]:
            inside.append(_is_among(positions(x.graph, x.shape, axis), cells))
            if updates.shape[axis] > 1:
                updates = _spread(updates, axis, cells, x.shape[axis])
    if combiner != "replace":
        updates = elementwise(combiner, x, updates)
    if not inside:
        return compose.expand(updates, x.shape)
    return where(reduce(partial(elementwise, "and"), inside), updates, x)


def _without_repeats(x: Value) -> Value:
    """`x` with size 1 on axes along which it is known to be constant, to spare spreading it."""
    if x.constant is not None and x.spec.size <= MAX_READ:
        cells = np.ascontiguousarray(x.constant.array()).reshape(-1, 1).view(np.uint8)
        is_uniform = (cells == cells[0]).all()
        return compose.sliced(x, dict.fromkeys(range(x.rank), slice(1))) if is_uniform else x
    if isinstance(x.op, Expand):
        return compose.with_rank(x.inputs[0], x.rank)
    is_moved = isinstance(x.op, Reshape | Transpose)
    if is_moved and (source := _without_repeats(x.inputs[0])).spec.size == 1:
        return compose.reshape(source, (1,) * x.rank)
    return x


def _is_among(numbers: Value, cells: range) -> Value:
    within = elementwise("and", numbers >= cells[0], numbers <= cells[-1])
    if cells.step == 1:
        return within
    remainders = elementwise("mod", numbers, cells.step)
    return elementwise("and", within, elementwise("equal", remainders, cells[0] % cells.step))


def _spread(x: Value, axis: int, cells: range, extent: int) -> Value:
    """Puts the cells of an axis at the positions `cells`, on an axis of `extent`."""
    if cells.step > 1:
        columns = compose.unsqueeze(x, [axis + 1])
        repeated = compose.expand(columns, replace_at(columns.shape, axis + 1, cells.step))
        x = compose.reshape(repeated, replace_at(x.shape, axis, length(cells) * cells.step))
    return pad_axis(x, axis, cells[0], extent - cells[0] - x.shape[axis])
