"""Makes a roll along several axes read only its input.

A roll is exported as a concatenation of two slices. Where it wraps around, a tile needs both ends
of the axis, so the rolled tensor must be stored. That would hold for each axis in turn. But a slice
of a concatenation is a concatenation of slices, and so all parts can come from the first tensor:

    concat(a, b, axis=0)[:, 4:]  ->  concat(a[:, 4:], b[:, 4:], axis=0)
"""

from tilert.graph.core import Graph, Value
from tilert.ops.base import replace_at
from tilert.ops.movers import Concat, Slice
from tilert.passes.rewrite import rewrite
from tilert.sizes import cell_range, length


def flatten_rolls(graph: Graph) -> None:
    def rule(value: Value, inputs: list[Value]) -> Value | None:
        return _sliced(inputs[0], value.op.ranges) if isinstance(value.op, Slice) else None

    if any(map(_is_roll, graph.computed())):
        rewrite(graph, rule)


def _sliced(x: Value, ranges: tuple[range, ...]) -> Value:
    if isinstance(x.op, Slice):
        pairs = zip(x.op.ranges, ranges, strict=True)
        return _sliced(x.inputs[0], tuple(_picked(cells, picks) for cells, picks in pairs))
    if (
        isinstance(op := x.op, Concat)
        and _is_roll(x)
        and ranges[op.axis] == cell_range(0, x.shape[op.axis])
    ):
        parts = (
            _sliced(y, replace_at(ranges, op.axis, cell_range(0, y.shape[op.axis])))
            for y in x.inputs
        )
        return x.graph.add(op, *parts)
    return x.graph.add(Slice(ranges), x)


def _picked(cells: range, picks: range) -> range:
    """The cells at the positions `picks`."""
    start, step = cells.start + cells.step * picks.start, cells.step * picks.step
    return cell_range(start, length(picks), step)


def _is_roll(x: Value) -> bool:
    return isinstance(x.op, Concat) and x.constant is None and _origin(x) is not None


def _origin(x: Value) -> Value | None:
    """The one tensor of which `x` is a slice, or two slices or rolls side by side."""
    if isinstance(x.op, Slice):
        return x.inputs[0]
    if isinstance(x.op, Concat) and len(x.inputs) == 2:
        first = _origin(x.inputs[0])
        return first if first is not None and first is _origin(x.inputs[1]) else None
    return None
