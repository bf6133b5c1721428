"""Takes a large pooling window an axis at a time. Kernels need time and memory for each tap."""

from math import prod

from tilert.graph.core import Graph, Value
from tilert.kernels.window import Slide
from tilert.lowering import compose
from tilert.ops.base import replace_at
from tilert.ops.windowed import Pool
from tilert.passes.rewrite import rewrite

MAX_TAPS = 1024


def split_large_pools(graph: Graph) -> None:
    def rule(value: Value, inputs: list[Value]) -> Value | None:
        op = value.op
        if not isinstance(op, Pool) or prod(slide.size for slide in op.window) <= MAX_TAPS:
            return None
        (x,), whole = inputs, []
        if op.kind != "l2":
            whole = [n for n, slide in enumerate(op.window, 1) if _covers(slide, x.shape[n])]
            x = compose.reduce(x, "mean" if op.kind == "average" else op.kind, whole)
        for number, slide in enumerate(op.window):
            if number + 1 not in whole and slide != Slide():
                window = replace_at((Slide(),) * len(op.window), number, slide)
                x = x.graph.add(Pool(op.kind, window, op.counted), x)
        return x

    rewrite(graph, rule, only_with=Pool)


def _covers(slide: Slide, extent: int) -> bool:
    """Whether its only window is the whole axis."""
    return (slide.size, slide.dilation, slide.before, slide.outputs(extent)) == (extent, 1, 0, 1)
