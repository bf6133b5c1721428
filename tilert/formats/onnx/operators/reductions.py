"""Reductions, running totals, and the functions of a whole row."""

from collections.abc import Callable, Sequence
from math import prod

from tilert.formats.onnx.registry import Context, imports
from tilert.graph.core import Value, elementwise
from tilert.lowering import compose, functions, indexing, norms
from tilert.lowering.functions import real, widened
from tilert.ops.base import require
from tilert.ops.rows import Accumulator
from tilert.region import Shape


def _sum_of_squares(x: Value, axes: Shape) -> Value:
    return compose.reduce(x * x, "sum", axes)


def _mean(x: Value, axes: Shape) -> Value:
    """The mean of no cells is 0, as in ONNX Runtime."""
    return compose.reduce(x, "mean" if x.spec.size else "sum", axes)


REDUCTIONS: dict[str, Callable[[Value, Shape], Value]] = {
    "ReduceSum": lambda x, axes: compose.reduce(x, "sum", axes),
    "ReduceMean": _mean,
    "ReduceProd": lambda x, axes: compose.reduce(x, "prod", axes),
    "ReduceMax": lambda x, axes: compose.reduce(x, "max", axes),
    "ReduceMin": lambda x, axes: compose.reduce(x, "min", axes),
    "ReduceL1": lambda x, axes: compose.reduce(elementwise("abs", x), "sum", axes),
    "ReduceL2": lambda x, axes: elementwise("sqrt", _sum_of_squares(real(x), axes)),
    "ReduceSumSquare": lambda x, axes: _sum_of_squares(widened(x), axes),
    "ReduceLogSum": lambda x, axes: elementwise("log", compose.reduce(real(x), "sum", axes)),
    "ReduceLogSumExp": lambda x, axes: norms.log_sum_exp(real(x), axes),
}
"""Each keeps the axes, and may give a wider type."""


@imports(*REDUCTIONS)
def reduction(
    context: Context,
    x: Value,
    axes_input: Value | None = None,
    *,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    if axes_input is not None and axes_input.spec.size:
        axes = context.integers(axes_input)
    if not axes and not noop_with_empty_axes:
        axes = range(x.rank)
    found = tuple({compose.axis_of(axis, x.rank) for axis in axes})
    result = compose.cast(REDUCTIONS[context.op_type](x, found), x.dtype)
    return result if keepdims else compose.squeeze(result, found)


@imports("ArgMax", "ArgMin")
def location(
    context: Context, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    last, keep = bool(select_last_index), bool(keepdims)
    return functions.locate(x, axis, largest=context.op_type == "ArgMax", last=last, keep=keep)


@imports("CumSum", "CumProd")
def running(
    context: Context, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0
) -> Value:
    require(axis.spec.size == 1, "it takes one axis")
    (along,) = context.integers(axis)
    reducer: Accumulator = "sum" if context.op_type == "CumSum" else "prod"
    return functions.accumulate(x, reducer, along, exclusive=bool(exclusive), reverse=bool(reverse))


@imports("LogCumSumExp")
def log_cumulative_sum_exp(_: Context, x: Value, *, axis: int = 0) -> Value:
    return functions.accumulate(x, "logsumexp", axis)


@imports("Softmax")
def softmax(context: Context, x: Value, *, axis: int | None = None) -> Value:
    return over_rows(compose.softmax, x, axis, context.opset)


@imports("LogSoftmax")
def log_softmax(context: Context, x: Value, *, axis: int | None = None) -> Value:
    return over_rows(lambda rows, along: norms.log_softmax(rows, [along]), x, axis, context.opset)


@imports("Hardmax")
def hardmax(context: Context, x: Value, *, axis: int | None = None) -> Value:
    return over_rows(_one_hot_largest, x, axis, context.opset)


def over_rows(
    function: Callable[[Value, int], Value], x: Value, axis: int | None, opset: int
) -> Value:
    """Calls `function` with a tensor and an axis. Before opset 13, a row spans all later axes."""
    if opset >= 13:
        return function(x, compose.axis_of(-1 if axis is None else axis, x.rank))
    first = compose.axis_of(1 if axis is None else axis, x.rank)
    rows = compose.reshape(x, (*x.shape[:first], prod(x.shape[first:])))
    return compose.reshape(function(rows, first), x.shape)


def _one_hot_largest(x: Value, axis: int) -> Value:
    if not x.spec.size:
        return x
    largest = functions.locate(x, axis, largest=True, keep=True)
    return compose.cast(indexing.one_hot(largest, x.shape[axis], axis), x.dtype)
