"""Folds a per-channel scale and shift, such as a batch norm, into the convolution before it."""

from typing import NamedTuple

import numpy as np

from tilert.dtypes import kind
from tilert.graph.core import Graph, Value
from tilert.graph.patterns import anything, constant, either, function_of, match, node
from tilert.lowering import compose
from tilert.ops.windowed import Conv
from tilert.passes.rewrite import rebuilt, rewrite, users


class _Affine(NamedTuple):
    """A convolution with constant filters, plus a constant."""

    conv: Value
    bias: Value | None = None


def fold_scales(graph: Graph) -> None:
    readers = users(graph)
    affine: dict[Value, _Affine] = {}
    """Each old value that is a convolution plus a constant, as those two in the new graph."""
    x = anything("x", lambda x: x in affine and len(readers[x]) == 1)
    steps = ("add", constant("operand")), ("multiply", constant("operand", _is_finite))
    pattern = either(*(node(f, *pair) for f, other in steps for pair in ((x, other), (other, x))))

    def rule(value: Value, inputs: list[Value]) -> Value | None:
        if isinstance(value.op, Conv) and inputs[1].constant and kind(value.dtype) == "f":
            affine[value] = _Affine(rebuilt(value, inputs))
            return affine[value].conv
        found = match(pattern, value)
        if found is None or not _is_per_channel(found["operand"], found["x"]):
            return None
        absorbed = _absorb(affine[found["x"]], function_of(value), found["operand"])
        conv, bias = affine[value] = absorbed
        return conv if bias is None else conv + bias

    rewrite(graph, rule, only_with=Conv)


def _is_per_channel(operand: Value, x: Value) -> bool:
    """Whether `operand` is one number, or one for each channel of `x`."""
    fits = operand.rank <= x.rank and operand.shape[-1:] in ((), (1,), x.shape[-1:])
    return fits and all(size == 1 for size in operand.shape[:-1])


def _is_finite(scale: Value) -> bool:
    """An infinite scale cannot move into the filters: products of both signs would sum to NaN."""
    return scale.constant is not None and bool(np.isfinite(scale.constant.array()).all())


def _absorb(affine: _Affine, function: str, operand: Value) -> _Affine:
    """A shift joins the bias, and a scale multiplies both the filters and the bias."""
    conv, bias = affine
    if function == "add":
        return _Affine(conv, operand if bias is None else bias + operand)
    graph, (x, filters) = conv.graph, conv.inputs
    graph.current = (*conv.nodes, *graph.current)
    scaled = filters * compose.reshape(operand, (operand.spec.size, *[1] * (filters.rank - 1)))
    return _Affine(rebuilt(conv, [x, scaled]), None if bias is None else bias * operand)
