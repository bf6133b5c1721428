"""Folds padding with zeros into the convolution after it. Not into a pool: that ignores its own."""

from dataclasses import replace

from tilert.graph.core import Graph, Value
from tilert.ops.resampling import Pad
from tilert.ops.windowed import Conv
from tilert.passes.rewrite import rewrite


def fold_padding(graph: Graph) -> None:
    def rule(value: Value, inputs: list[Value]) -> Value | None:
        if not isinstance(value.op, Conv) or not isinstance(inputs[0].op, Pad):
            return None
        (x, fill), (batch, *spatial, channels) = inputs[0].inputs, inputs[0].op.widths
        if (
            any((*batch, *channels))
            or not x.spec.size
            or fill.constant is None
            or fill.constant.array().any()
        ):
            return None
        window = tuple(
            slide._replace(before=slide.before + before, after=slide.after + after)
            for slide, (before, after) in zip(value.op.window, spatial, strict=True)
        )
        return value.graph.add(replace(value.op, window=window), x, inputs[1])

    rewrite(graph, rule, only_with=Pad)
