"""Turns a product of two dequantised tensors into an exact product of their integers, and a scale.

conv((x - a) * s, (w - b) * t)   becomes   cast(IntegerProduct(x, w, a, b)) * (s * t)
"""

from functools import reduce
from operator import mul

from tilert.dtypes import FLOAT32, INT32
from tilert.graph.core import Graph, Value, constant_like
from tilert.lowering import compose
from tilert.ops.integer import INT32_TERMS, IntegerProduct
from tilert.ops.matmul import MatMul
from tilert.ops.windowed import Conv
from tilert.passes.rewrite import rewrite
from tilert.passes.stored_forms import StoredForm, StoredForms, is_narrow_integer


def find_integer_products(graph: Graph) -> None:
    forms = StoredForms()

    def rule(value: Value, inputs: list[Value]) -> Value | None:
        if not isinstance(value.op, Conv | MatMul):
            return None
        x, op = forms.of(inputs[0]), IntegerProduct(value.op)
        if not x or not x.is_integer or not _varies_by_row(op, x):
            return None
        w = forms.of(inputs[1])
        if not w or not w.is_integer or not w.is_uniform_along(op.summed_axes(w.cells.rank)):
            return None
        if value.dtype == FLOAT32 and (
            w.cells.constant is None  # Packing bytes in every run costs more than they save.
            or op.terms(w.cells.spec) > INT32_TERMS
        ):
            return None
        sums = compose.cast(_sums(op, x, w), value.dtype)
        scale = w.scale
        if scale is not None and scale.rank and isinstance(op.plain, Conv):
            scale = compose.reshape(scale, [-1])
        scales = [factor for factor in (x.scale, scale) if factor is not None]
        return sums * reduce(mul, scales) if scales else sums

    if any(is_narrow_integer(x.dtype) for value in graph.computed() for x in value.inputs):
        rewrite(graph, rule)


def _sums(op: IntegerProduct, x: StoredForm, w: StoredForm) -> Value:
    """Where rows have zero points of their own, each takes that many column sums off."""
    graph, w_zero = x.cells.graph, compose.with_rank(w.zero_point(), w.cells.rank)
    if x.zero is None or not x.zero.rank:
        return graph.add(op, x.cells, w.cells, x.zero_point(), w_zero)
    sums = graph.add(op, x.cells, w.cells, constant_like(x.cells, 0), w_zero)
    steps = compose.cast(w.cells, INT32) - compose.cast(w_zero, INT32)
    return sums - compose.cast(x.zero, INT32) * compose.reduce(steps, "sum", [-2])


def _varies_by_row(op: IntegerProduct, x: StoredForm) -> bool:
    """Whether each row of a matrix, or else the whole input, has one zero point and scale."""
    if isinstance(op.plain, Conv):
        return not any(parameter.rank for parameter in x.parameters)
    return x.is_uniform_along([x.cells.rank - 1])
