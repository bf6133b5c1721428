"""Folds a per-channel scale and shift, such as a batch norm, into the convolution before it."""

from typing import NamedTuple

import numpy as np

from tilert.dtypes import kind
from tilert.graph.core import Graph, Value
from tilert.lowering import compose
from tilert.ops.elementwise import Elementwise
from tilert.ops.windowed import Conv
from tilert.passes.rewrite import rebuilt, rewrite, users


class _Affine(NamedTuple):
    """A convolution with constant filters, plus a constant."""

    conv: Value
    bias: Value | None = None


def fold_scales(graph: Graph) -> None:
    readers = users(graph)
    affine: dict[Value, _Affine] = {}

    def rule(value: Value, inputs: list[Value]) -> Value | None:
        if isinstance(value.op, Conv) and inputs[1].constant and kind(value.dtype) == "f":
            affine[value] = _Affine(rebuilt(value, inputs))
            return affine[value].conv
        if not isinstance(value.op, Elementwise) or len(inputs) != 2:
            return None
        for source, operand in zip(value.inputs, reversed(inputs), strict=True):
            if source in affine and len(readers[source]) == 1 and _per_channel(operand, source):
                function = value.op.program[0].function
                if function == "add" or (function == "multiply" and _is_finite(operand)):
                    conv, bias = affine[value] = _absorb(affine[source], function, operand)
                    return conv if bias is None else conv + bias
        return None

    rewrite(graph, rule, only_with=Conv)


def _per_channel(operand: Value, x: Value) -> bool:
    fits = operand.rank <= x.rank and operand.shape[-1:] in ((), (1,), x.shape[-1:])
    return operand.constant is not None and fits and set(operand.shape[:-1]) <= {1}


def _is_finite(scale: Value) -> bool:
    """Infinite filters of both signs would sum to NaN."""
    return scale.constant is not None and bool(np.isfinite(scale.constant.array()).all())


def _absorb(affine: _Affine, function: str, operand: Value) -> _Affine:
    conv, bias = affine
    if function == "add":
        return _Affine(conv, operand if bias is None else bias + operand)
    graph, (x, filters) = conv.graph, conv.inputs
    graph.current = (*conv.nodes, *graph.current)
    scaled = filters * compose.reshape(operand, (operand.spec.size, *[1] * (filters.rank - 1)))
    return _Affine(rebuilt(conv, [x, scaled]), None if bias is None else bias * operand)
