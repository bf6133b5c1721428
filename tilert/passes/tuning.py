"""Fixes the shape for which a convolution with free sizes chooses its algorithm.

Each algorithm packs the weights in its own way, so a choice that followed the shape would keep a
copy of the weights for each. It follows a typical input instead. Only a large feature map, on which
the algorithms for small ones lose too much, gets a second choice.
"""

from dataclasses import replace
from math import prod

from tilert.graph.core import Graph, Value
from tilert.ops.windowed import Conv
from tilert.ops.winograd import suits_winograd
from tilert.passes.rewrite import rewrite
from tilert.sizes import holds_sizes, nominal

SMALL_PIXELS = 512
"""From this many pixels on, more of them hardly change which algorithm is the quickest."""
LARGE_PIXELS = 2048
"""An output of this many pixels, over all its images, is too large for a small map's choice."""
LARGE_MAP = (1, 256, 256)
"""The images, rows and columns that an output of LARGE_PIXELS or more is tuned for."""


def tune_convolutions(graph: Graph) -> None:
    def rule(value: Value, inputs: list[Value]) -> Value | None:
        op = value.op
        if not (isinstance(op, Conv) and op.groups == 1 and holds_sizes(value.shape)):
            return None
        if not suits_winograd(op.window, inputs[1].shape[-1]):
            return None
        *pixels, channels = map(nominal, value.shape)
        is_large = prod(pixels) < SMALL_PIXELS and prod(value.shape[:-1]) >= LARGE_PIXELS
        tuned = replace(op, tuned_for=(*(LARGE_MAP if is_large else pixels), channels))
        return graph.add(tuned, *inputs)

    if graph.has_symbols:
        rewrite(graph, rule, only_with=Conv)
