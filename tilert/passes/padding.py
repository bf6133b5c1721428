"""Folds a Pad of zeros into the convolution after it.

A pool cannot take one in, since it leaves its own padding out of a maximum or a mean.
"""

from dataclasses import replace
from typing import cast

from tilert.graph.core import Graph, Value
from tilert.graph.patterns import anything, constant, node
from tilert.ops.resampling import Pad
from tilert.ops.windowed import Conv
from tilert.passes.rewrite import replace_matches

_ZERO = constant(where=lambda fill: fill.constant and not fill.constant.array().any())
_PADDED = node(Pad, anything("x", lambda x: x.spec.size), _ZERO, name="padded")


def fold_padding(graph: Graph) -> None:
    def folded(value: Value, x: Value, padded: Value, filters: Value) -> Value:
        conv, (batch, *spatial, channels) = cast(Conv, value.op), cast(Pad, padded.op).widths
        if any((*batch, *channels)):
            return value
        window = tuple(
            slide._replace(before=slide.before + before, after=slide.after + after)
            for slide, (before, after) in zip(conv.window, spatial, strict=True)
        )
        return graph.add(replace(conv, window=window), x, filters)

    replace_matches(graph, node(Conv, _PADDED, anything("filters")), folded, only_with=Pad)
