"""Choosing cells by their values. Where a shape depends on them, the trace reads only a count."""

from math import prod
from typing import NamedTuple

from tilert.dtypes import BOOL, INT64, zero_of
from tilert.graph.core import Value
from tilert.lowering import compose
from tilert.lowering.functions import not_equal
from tilert.lowering.indexing import arange, gather, put, take
from tilert.ops.selection import Distinct, NonZero, TopK
from tilert.sizes import as_size


def top_k(x: Value, count: int, axis: int = -1, *, largest: bool = True) -> tuple[Value, Value]:
    """Returns the `count` most extreme values along `axis`, in order, and their int64 indices."""
    indices = x.graph.add(TopK(compose.axis_of(axis, x.rank), as_size(count), largest), x)
    return take(x, {axis: indices}), indices


def nonzero(x: Value) -> Value:
    """Returns the positions of the cells that are not zero, or not empty, as (axes, count)."""
    mask = x if x.dtype == BOOL else not_equal(x, zero_of(x.dtype))
    count = _read_count(compose.reduce(compose.cast(mask, INT64), "sum", None), keeping=mask)
    return x.graph.add(NonZero(count), mask)


class Unique(NamedTuple):
    values: Value
    firsts: Value
    """For each of the values, the index of the input slice where it first occurs."""
    inverse: Value
    """For each slice of the input, its index among the values."""
    counts: Value


def unique(x: Value, axis: int, *, ascending: bool = True) -> Unique:
    """Finds the distinct slices along `axis`, sorted or in the order of their first occurrence."""
    graph, slices = x.graph, compose.move_axis(x, axis, 0)
    extent = slices.shape[0]
    inverse = graph.add(Distinct(), compose.reshape(slices, (extent, prod(slices.shape[1:]))))
    count = _read_count(compose.reduce(inverse, "max", None), keeping=inverse) + 1 if extent else 0

    def filled(number: int, size: int) -> Value:
        return compose.full(graph, [size], number, INT64)

    firsts = put(filled(extent, count), {0: inverse}, arange(graph, extent), "minimum")
    if not ascending:
        firsts, order = top_k(firsts, count, largest=False)
        inverse = gather(put(filled(0, count), {0: order}, arange(graph, count)), inverse)
    counts = put(filled(0, count), {0: inverse}, filled(1, extent), "add")
    return Unique(gather(x, firsts, axis), firsts, inverse, counts)


def _read_count(count: Value, *, keeping: Value) -> int:
    """Reads `count`, which ends a segment, and keeps `keeping` for the next segment to use."""
    with count.graph.holding({"counted": keeping}):
        return as_size(count.graph.read_cells(count)[0][0])
