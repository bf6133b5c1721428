"""Splits a long reduction into a local one over fixed blocks, and a short one after it.

The first half can be cut anywhere and joins a chain, so a global pool never needs its input whole.
"""

from math import prod

from tilert.dtypes import kind
from tilert.graph.core import Graph, Value
from tilert.lowering import compose
from tilert.ops.reductions import BlockReduce, Reduce
from tilert.passes.rewrite import rewrite
from tilert.region import Shape

LONG = 8192
"""Cells for each output, beyond which a reduction is split."""
BLOCK_CELLS = 512
MAX_BLOCK_WIDTH = 64
"""Where there are several axes: blocks are wide, since a chain holds whole rows of them."""


def split_long_reductions(graph: Graph) -> None:
    def rule(value: Value, inputs: list[Value]) -> Value | None:
        op = value.op
        if not isinstance(op, Reduce) or op.reducer == "prod" or not inputs[0].spec.size:
            return None
        (x,), count = inputs, inputs[0].spec.size // value.spec.size
        if count <= LONG or (op.reducer == "mean" and kind(x.dtype) != "f"):
            return None
        reducer = "sum" if op.reducer == "mean" else op.reducer
        while prod(x.shape[axis] for axis in op.axes) > LONG:
            x = x.graph.add(BlockReduce(reducer, _block(x.shape, op.axes)), x)
        total = compose.reduce(x, reducer, op.axes)
        return compose.cast(total / count if op.reducer == "mean" else total, value.dtype)

    rewrite(graph, rule, only_with=Reduce)


def _block(shape: Shape, axes: Shape) -> Shape:
    block, long = [1] * len(shape), [axis for axis in axes if shape[axis] > 1]
    for axis in reversed(long):
        room = BLOCK_CELLS // prod(block)
        block[axis] = min(shape[axis], room if axis == long[0] else min(room, MAX_BLOCK_WIDTH))
    return tuple(block)
