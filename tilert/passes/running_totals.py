"""Splits a long running sum into fixed blocks, so that its axis can be cut.

Each block gets running sums of its own, plus the total of all blocks before it:

    (1, 2, 3, 4, 5, 6)  ->  (1, 3), (3, 7), (5, 11)  plus  0, 3, 10  ->  (1, 3, 6, 10, 15, 21)
"""

from dataclasses import replace

from tilert.dtypes import FLOAT64, kind
from tilert.graph.core import Graph, Value
from tilert.graph.patterns import anything, node
from tilert.lowering import compose
from tilert.lowering.padding import pad_axis
from tilert.ops.rows import Cumulative
from tilert.passes.reductions import BLOCK_CELLS, LONG_REDUCTION
from tilert.passes.rewrite import replace_matches
from tilert.region import ceil_div, round_up


def split_running_totals(graph: Graph) -> None:
    def replacement(value: Value, x: Value) -> Value:
        assert isinstance(value.op, Cumulative)
        wide = compose.cast(x, FLOAT64 if kind(x.dtype) == "f" else x.dtype)
        return compose.cast(_in_blocks(value.op, wide), x.dtype)

    replace_matches(graph, node(Cumulative, anything("x"), where=_is_long), replacement, Cumulative)


def _is_long(value: Value) -> bool:
    op = value.op
    assert isinstance(op, Cumulative)
    return op.reducer == "sum" and value.spec.size > 0 and value.shape[op.axis] > LONG_REDUCTION


def _in_blocks(op: Cumulative, x: Value) -> Value:
    axis, extent = op.axis, x.shape[op.axis]
    if extent <= LONG_REDUCTION:
        return x.graph.add(op, x)
    padded = pad_axis(x, axis, 0, round_up(extent, BLOCK_CELLS) - extent)
    split = (*x.shape[:axis], ceil_div(extent, BLOCK_CELLS), BLOCK_CELLS, *x.shape[axis + 1 :])
    blocks = compose.reshape(padded, split)
    earlier = _in_blocks(replace(op, exclusive=True), compose.reduce(blocks, "sum", [axis + 1]))
    totals = x.graph.add(replace(op, axis=axis + 1), blocks) + earlier
    return compose.sliced(compose.reshape(totals, padded.shape), {axis: slice(extent)})
