"""Splits a pool with a large window into one for each axis, which together have far fewer taps."""

from math import prod

from tilert.graph.core import Graph, Value
from tilert.graph.patterns import anything, node
from tilert.kernels.window import Slide
from tilert.lowering import compose
from tilert.ops.base import replace_at
from tilert.ops.windowed import Pool
from tilert.passes.rewrite import replace_matches

MAX_TAPS = 1024
"""A window of more cells than this is split. A kernel keeps an address for each of them."""


def split_large_pools(graph: Graph) -> None:
    replace_matches(graph, node(Pool, anything("x"), where=_is_large), _by_axis, only_with=Pool)


def _is_large(value: Value) -> bool:
    return isinstance(value.op, Pool) and prod(slide.size for slide in value.op.window) > MAX_TAPS


def _by_axis(value: Value, x: Value) -> Value:
    """An axis that the window covers becomes a reduction, and each other axis a pool of its own."""
    op, whole = value.op, []
    assert isinstance(op, Pool)
    if op.kind != "l2":
        whole = [n for n, slide in enumerate(op.window, 1) if _covers(slide, x.shape[n])]
        x = compose.reduce(x, "mean" if op.kind == "average" else op.kind, whole)
    for number, slide in enumerate(op.window):
        if number + 1 not in whole and slide != Slide():
            window = replace_at((Slide(),) * len(op.window), number, slide)
            x = x.graph.add(Pool(op.kind, window, op.counted), x)
    return x


def _covers(slide: Slide, extent: int) -> bool:
    """Whether the window has one position along an axis, and covers all of it there."""
    return (slide.size, slide.dilation, slide.before, slide.outputs(extent)) == (extent, 1, 0, 1)
