"""Matrix products and determinants."""

from tilert.dtypes import FLOAT64, kind
from tilert.formats import limits
from tilert.formats.onnx.registry import Context, imports
from tilert.graph.core import Value
from tilert.lowering import compose
from tilert.lowering.einsum import einsum
from tilert.lowering.functions import widened
from tilert.ops.base import common_type, require
from tilert.ops.transforms import Determinant


@imports("MatMul")
def matmul(_: Context, a: Value, b: Value) -> Value:
    return compose.matmul(a, b)


@imports("Gemm")
def gemm(
    _: Context,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    require(a.rank > 0 and b.rank == 2, "it multiplies rows by a matrix")
    dtype = common_type("fiu", *(x.spec for x in (a, b, c) if x is not None))
    a = compose.move_axis(a, -1, -2) if transA and a.rank > 1 else a
    b = compose.transpose(b) if transB else b
    y = compose.matmul(widened(a), widened(b))
    if kind(dtype) != "f" and not {alpha, beta} <= {0, 1}:
        y = compose.cast(y, FLOAT64)
    y = y if alpha == 1 else y * alpha
    if c is not None and beta != 0:
        require(compose.stretches(c, y.shape), f"C does not stretch to {y.shape}")
        c = compose.cast(c, y.dtype)
        y = y + (c if beta == 1 else c * beta)
    return compose.cast(y, dtype)


@imports("Einsum")
def einstein_sum(_: Context, first: Value, *others: Value, equation: str) -> Value:
    limits.check(1 + len(others), limits.EINSUM_OPERANDS, "operands of an Einsum")
    return einsum(equation, first, *others)


@imports("Det")
def determinant(context: Context, x: Value) -> Value:
    return context.graph.add(Determinant(), x)
