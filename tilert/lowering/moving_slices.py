"""Slices whose place is computed, and whose plan depends only on their width."""

from collections.abc import Sequence

from tilert.dtypes import INT64
from tilert.graph.core import Value, elementwise
from tilert.lowering import compose, indexing


def moving_slice(x: Value, starts: Value, stops: Value, axes: Sequence[int]) -> Value:
    """Slices `axes` by Python's rules, with a step of 1. Reading the widths ends a segment.

    In a loop, x[4 * i : 4 * i + 4] of 10 cells has the widths 4, 4 and 2. So it takes two plans,
    where reading its bounds would take one for each step.
    """
    graph = x.graph
    extents = graph.constant([x.shape[axis] for axis in axes], INT64)

    def inside(bounds: Value) -> Value:
        bounds = compose.cast(bounds, INT64)
        return compose.clip(elementwise("where", bounds < 0, bounds + extents, bounds), 0, extents)

    firsts = inside(starts)
    (widths,) = graph.read(compose.clip(inside(stops) - firsts, 0))
    for axis, first, width in zip(axes, compose.unstack(firsts, 0), widths.tolist(), strict=True):
        if 0 < width < x.shape[axis]:
            x = indexing.gather(x, indexing.arange(graph, width) + first, axis)
        else:
            x = compose.sliced(x, {axis: slice(width)})
    return x
