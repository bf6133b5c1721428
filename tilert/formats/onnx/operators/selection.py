"""Operators that choose cells by their values."""

from math import nan

from tilert.dtypes import BOOL, FLOAT32
from tilert.formats.onnx.operators.shapes import scalar
from tilert.formats.onnx.registry import Context, imports
from tilert.graph.core import Value
from tilert.lowering import compose, indexing, selection
from tilert.ops.base import require
from tilert.ops.selection import NonMaxSuppression


@imports("TopK")
def top_k(
    context: Context,
    x: Value,
    count: Value | None = None,
    *,
    axis: int = -1,
    k: int = -1,
    largest: int = 1,
    sorted: int = 1,
) -> tuple[Value, Value]:
    """Without `sorted` any order will do, the sorted one included."""
    if count is not None:
        (k,) = context.integers(scalar(count, "K"))
    return selection.top_k(x, k, axis, largest=bool(largest))


@imports("NonZero")
def nonzero(_: Context, x: Value) -> Value:
    return selection.nonzero(x)


@imports("Compress")
def compress(_: Context, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    require(condition.rank == 1 and condition.dtype == BOOL, "its condition must be a bool vector")
    x = _flat_unless(axis, x)
    along = compose.axis_of(axis or 0, x.rank)
    # ONNX Runtime ignores the part of a condition that is longer than the axis.
    condition = compose.sliced(condition, {0: slice(x.shape[along])})
    return indexing.gather(x, compose.squeeze(selection.nonzero(condition), [0]), along)


@imports("Unique")
def unique(_: Context, x: Value, *, axis: int | None = None, sorted: int = 1) -> selection.Unique:
    return selection.unique(_flat_unless(axis, x), axis or 0, ascending=bool(sorted))


def _flat_unless(axis: int | None, x: Value) -> Value:
    return compose.reshape(x, [x.spec.size]) if axis is None else x


@imports("NonMaxSuppression")
def non_max_suppression(
    context: Context,
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    floor: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    require(boxes.shape[2:] == (4,), "its boxes must have shape (batch, n, 4)")
    if center_point_box:
        centres, sides = compose.split_evenly(boxes, 2, -1)
        boxes = compose.concat([centres - sides / 2, centres + sides / 2], -1)
    (limit,) = [0] if most is None else context.integers(scalar(most, "limit"))
    bounds = (
        context.graph.constant(default, FLOAT32) if bound is None else scalar(bound, "threshold")
        for bound, default in ((overlap, 0), (floor, nan))
    )
    kept = context.graph.add(
        NonMaxSuppression(min(max(limit, 0), boxes.shape[1])), boxes, scores, *bounds
    )
    with context.graph.holding({"kept": kept}):
        places = compose.transpose(selection.nonzero(kept >= 0))
    chosen = compose.unsqueeze(indexing.gather_nd(kept, places), [1])
    return compose.concat([compose.sliced(places, {1: slice(2)}), chosen], 1)
