"""Gathering and scattering, and masks made of positions."""

from tilert.dtypes import INT64, zero_of
from tilert.formats.onnx.operators.shapes import scalar
from tilert.formats.onnx.registry import Context, imports
from tilert.formats.onnx.tensors import dtype_of
from tilert.graph.core import Value, elementwise
from tilert.kernels.numpy.indexing import Combiner
from tilert.lowering import compose, indexing
from tilert.lowering.functions import where
from tilert.ops.base import replace_at, require

_COMBINERS: dict[str, Combiner] = {
    "none": "replace",
    "add": "add",
    "mul": "multiply",
    "max": "maximum",
    "min": "minimum",
    "mean": "mean",
}


def _combiner(reduction: str) -> Combiner:
    require(reduction in _COMBINERS, f'its reduction cannot be "{reduction}"')
    return _COMBINERS[reduction]


@imports("Gather")
def gather(_: Context, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return indexing.gather(x, indices, axis)


@imports("GatherElements")
def gather_elements(_: Context, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return indexing.gather_elements(x, indices, axis)


@imports("GatherND")
def gather_nd(_: Context, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return indexing.gather_nd(x, indices, batch_dims)


@imports("Scatter", "ScatterElements")
def scatter_elements(
    _: Context, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    require(indices.shape == updates.shape, "its indices and updates must have one shape")
    return indexing.put(x, {axis: indices}, updates, _combiner(reduction))


@imports("ScatterND")
def scatter_nd(
    _: Context, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value:
    return indexing.scatter_nd(x, indices, updates, _combiner(reduction))


@imports("TensorScatter")
def tensor_scatter(
    context: Context,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    axis = compose.axis_of(axis, cache.rank)
    require(mode in ("linear", "circular"), f'its mode cannot be "{mode}"')
    fits = axis > 0 and replace_at(update.shape, axis, 0) == replace_at(cache.shape, axis, 0)
    require(
        fits and update.rank == cache.rank and update.shape <= cache.shape,
        "its update does not fit in its cache",
    )
    cells = indexing.positions(context.graph, update.shape, axis)
    if starts is not None:
        cells += _for_each(starts, cache, 0)
    if mode == "circular":
        cells = elementwise("mod", cells, cache.shape[axis])
    return indexing.put(cache, {axis: cells}, update)


@imports("ReverseSequence")
def reverse_sequence(
    context: Context, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    batch_axis, time_axis = compose.axes_of([batch_axis, time_axis], x.rank)
    times = indexing.positions(context.graph, x.shape, time_axis)
    ends = _for_each(lengths, x, batch_axis)
    cells = where(times < ends, ends - 1 - times, times)
    out_of_range = ends - x.shape[time_axis]  # so that a negative length is refused
    return indexing.take(x, {time_axis: where(ends < 0, out_of_range, cells)})


def _for_each(numbers: Value, x: Value, axis: int) -> Value:
    """A number for each position along an axis of `x`, shaped to broadcast against it."""
    count = x.shape[axis]
    require(numbers.shape == (count,), f"it needs a number for each of {count} sequences")
    return compose.reshape(compose.cast(numbers, INT64), replace_at((1,) * x.rank, axis, count))


@imports("OneHot")
def one_hot(
    context: Context, indices: Value, depth: Value, values: Value, *, axis: int = -1
) -> Value:
    require(values.shape == (2,), "its values must be a pair")
    (classes,) = context.integers(compose.cast(scalar(depth, "depth"), INT64))
    cells = compose.unsqueeze(compose.cast(indices, INT64), [axis])
    cells = where(cells < 0, cells + classes, cells)
    off, on = compose.split_evenly(values, 2, 0)
    return where(indexing.one_hot(cells, classes, axis), on, off)


@imports("Trilu")
def trilu(context: Context, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    diagonal, columns = _diagonal(
        x, context.graph.constant(0, INT64) if k is None else scalar(k, "k")
    )
    kept = diagonal <= columns if upper else columns <= diagonal
    return where(kept, x, zero_of(x.dtype))


@imports("EyeLike")
def eye_like(context: Context, x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    require(x.rank == 2, "its input must be a matrix")
    ones = elementwise("equal", *_diagonal(x, context.graph.constant(k, INT64)))
    return compose.cast(ones, x.dtype if dtype is None else dtype_of(dtype))


def _diagonal(x: Value, k: Value) -> tuple[Value, Value]:
    """The column at which each row meets diagonal `k`, and each column's own number."""
    require(x.rank >= 2, "its input must hold matrices")
    rows, columns = (indexing.positions(x.graph, x.shape, axis) for axis in (-2, -1))
    return rows + compose.clip(compose.cast(k, INT64), -x.shape[-2], x.shape[-1]), columns
