"""Matrix products."""

from tilert.formats.onnx.registry import Context, imports
from tilert.graph import compose
from tilert.graph.core import Value
from tilert.ops.base import broadcast_shapes, require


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
    require(a.rank == b.rank == 2, "it multiplies matrices")
    y = compose.matmul(compose.transpose(a) if transA else a, compose.transpose(b) if transB else b)
    y = y if alpha == 1 else y * alpha
    if c is None or beta == 0:
        return y
    require(broadcast_shapes(c.shape, y.shape) == y.shape, f"C does not stretch to {y.shape}")
    return y + (c if beta == 1 else c * beta)
