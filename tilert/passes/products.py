"""Sums the long axis of a matrix product or a convolution in fixed blocks.

A kernel keeps one running float32 sum for each output. Over all pixels of a large image, that sum
grows until a further term hardly changes it: at 16 million terms it is 2% off. So each block gets
a product of its own, and the blocks' results are added in float64. They can also go to different
tiles, so the long axis is never needed whole.

A Gram matrix of 48 channels over 1,000,000 pixels becomes:

    (48, 1000000) @ (1000000, 48)  ->  sum over axis 0 of (4000, 48, 250) @ (4000, 250, 48)
"""

from math import prod

from tilert.dtypes import FLOAT32, FLOAT64
from tilert.graph.core import Graph, Value
from tilert.graph.patterns import anything, node
from tilert.lowering import compose
from tilert.lowering.functions import add_all
from tilert.lowering.padding import pad_axis
from tilert.ops.base import replace_at
from tilert.ops.blocks import RoundBlocks
from tilert.ops.matmul import MatMul
from tilert.ops.windowed import Conv
from tilert.passes.rewrite import replace_matches
from tilert.region import ceil_div

LONG_PRODUCT = 8192
"""Terms for each output, beyond which a matrix product is split."""
BLOCK_TERMS = (256, 4096)
"""The least and the most terms of a block. Even 256 equal terms, the worst case, sum to within
4e-6. Larger blocks serve only products whose blocks' results would outweigh their inputs."""
LONG_CONVOLUTION = 1 << 16
"""Terms for each output, beyond which a convolution is split. Trained layers have fewer."""
MAX_CONVOLUTION_PARTS = 256
"""Each part is a node, and takes time to plan."""


def split_long_products(graph: Graph) -> None:
    for op, replacement in (MatMul, _product_in_blocks), (Conv, _convolution_in_parts):
        long = node(op, anything("a"), anything("b"), where=_is_long)
        if any(isinstance(value.op, op) and _is_long(value) for value in graph.computed()):
            replace_matches(graph, long, replacement, only_with=op)


def _product_in_blocks(_: Value, a: Value, b: Value) -> Value:
    return blocked_product(a, b)


def _is_long(value: Value) -> bool:
    x, weights = value.inputs
    if isinstance(value.op, MatMul):
        is_in_blocks = isinstance(x.op, RoundBlocks)  # Its kernel sums each block by itself.
        return x.shape[-1] > LONG_PRODUCT and value.spec.size > 0 and not is_in_blocks
    return (
        value.dtype == FLOAT32
        and prod(weights.shape[1:]) > LONG_CONVOLUTION
        and value.spec.size > 0
    )


def blocked_product(a: Value, b: Value, summed: int = 1) -> Value:
    """Multiplies in blocks of terms. The last `summed` - 1 leading axes are summed too."""
    (rows, terms), columns = a.shape[-2:], b.shape[-1]
    block = _block_terms(rows, terms, columns)
    count, zeros = ceil_div(terms, block), -terms % block
    a, b = pad_axis(a, -1, 0, zeros), pad_axis(b, -2, 0, zeros)
    left = compose.move_axis(compose.reshape(a, (*a.shape[:-1], count, block)), -2, -3)
    right = compose.reshape(b, (*b.shape[:-2], count, block, columns))
    return compose.reduce(
        a.graph.add(MatMul(), left, right), "sum", range(-2 - summed, -2), keep=False
    )


def _block_terms(rows: int, terms: int, columns: int) -> int:
    """A block that divides `terms` needs no padding, so one up to half as long is preferred."""
    least, most = BLOCK_TERMS
    longest = min(max(4 * rows * columns // (rows + columns), least), most, terms)
    return next((n for n in range(longest, longest // 2, -1) if terms % n == 0), longest)


def _convolution_in_parts(out: Value, a: Value, b: Value) -> Value:
    """Cuts the filter along its longest summed axis. Each part sees its own stretch of input."""
    op, x, filters = out.op, a, b
    assert isinstance(op, Conv)
    axes = range(1, filters.rank if op.groups == 1 else filters.rank - 1)
    axis = max(axes, key=lambda axis: filters.shape[axis], default=0)
    if not axis:
        return out
    extent = filters.shape[axis]
    parts = min(ceil_div(prod(filters.shape[1:]), LONG_PRODUCT), MAX_CONVOLUTION_PARTS)
    step, results = ceil_div(extent, parts), []
    for first in range(0, extent, step):
        cut = {axis: slice(first, min(first + step, extent))}
        taps = compose.sliced(filters, cut)
        if axis == filters.rank - 1:
            part, window = compose.sliced(x, cut), op.window
        else:
            whole = op.window[axis - 1]
            slide = whole._replace(size=taps.shape[axis], before=0, after=0)
            start = first * whole.dilation - whole.before
            stop = start + slide.reach(0, out.shape[axis])[1]
            part = pad_axis(x, axis, -start, stop - x.shape[axis])
            window = replace_at(op.window, axis - 1, slide)
        results.append(compose.cast(x.graph.add(Conv(window, op.groups), part, taps), FLOAT64))
    return compose.cast(add_all(results), FLOAT32)
