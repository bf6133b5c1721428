"""Splits a long reduction into a local one over fixed blocks, and a short one after it.

The first reduction can be cut between any blocks, and so can join a chain. A global pool then never
needs its input whole.
"""

from math import prod

from tilert.dtypes import kind
from tilert.graph.core import Graph, Value
from tilert.graph.patterns import anything, node
from tilert.lowering import compose
from tilert.ops.reductions import BlockReduce, Reduce
from tilert.passes.rewrite import replace_matches
from tilert.region import Shape
from tilert.sizes import is_free

LONG_REDUCTION = 8192
"""A reduction of more cells than this for each output is split."""
BLOCK_CELLS = 512
"""The cells that one block reduces to one. Each level of blocks shrinks the tensor this much."""
MAX_BLOCK_WIDTH = 64
"""The most cells of a block along any reduced axis but the outermost. A block of an image is then
8 rows of 64, and a chain needs to hold only those 8 rows."""
MIN_FIXED_CELLS = 32
"""The fewest cells on the fixed axes of a maximum or minimum that are worth a step of their own."""


def split_long_reductions(graph: Graph) -> None:
    if graph.has_symbols:
        extreme = node(Reduce, anything("x"), where=_is_partly_free_extreme)
        replace_matches(graph, extreme, _fixed_axes_first, Reduce)
    replace_matches(graph, node(Reduce, anything("x"), where=_is_long), _in_blocks, Reduce)


def _fixed_axes(op: Reduce, x: Value) -> Shape:
    return tuple(axis for axis in op.axes if not is_free(x.shape[axis]))


def _is_partly_free_extreme(value: Value) -> bool:
    op, (x,) = value.op, value.inputs
    assert isinstance(op, Reduce)
    if op.reducer not in ("max", "min") or (fixed := _fixed_axes(op, x)) == op.axes:
        return False
    return prod(x.shape[axis] for axis in fixed) >= MIN_FIXED_CELLS


def _fixed_axes_first(value: Value, x: Value) -> Value:
    """The order cannot change a maximum or a minimum, so this one is chosen to need few traces.

    The range of tokens by 768 channels would otherwise turn long at the eleventh token.
    """
    op = value.op
    assert isinstance(op, Reduce)
    return compose.reduce(compose.reduce(x, op.reducer, _fixed_axes(op, x)), op.reducer, op.axes)


def _is_long(value: Value) -> bool:
    """A product has no kernel for blocks, and a mean of integers must divide only once."""
    op, (x,) = value.op, value.inputs
    assert isinstance(op, Reduce)
    can_split = op.reducer != "prod" and (op.reducer != "mean" or kind(x.dtype) == "f")
    return can_split and x.spec.size > LONG_REDUCTION * value.spec.size


def _in_blocks(value: Value, x: Value) -> Value:
    op, count = value.op, x.spec.size // value.spec.size
    assert isinstance(op, Reduce)
    assert op.reducer != "prod"
    reducer = "sum" if op.reducer == "mean" else op.reducer
    while prod(x.shape[axis] for axis in op.axes) > LONG_REDUCTION:
        x = x.graph.add(BlockReduce(reducer, _block(x.shape, op.axes)), x)
    total = compose.reduce(x, reducer, op.axes)
    return compose.cast(total / count if op.reducer == "mean" else total, value.dtype)


def _block(shape: Shape, axes: Shape) -> Shape:
    """The shape of a block, which is filled from the innermost reduced axis outward."""
    block, long = [1] * len(shape), [axis for axis in axes if shape[axis] > 1]
    for axis in reversed(long):
        room = BLOCK_CELLS // prod(block)
        block[axis] = min(shape[axis], room if axis == long[0] else min(room, MAX_BLOCK_WIDTH))
    return tuple(block)
