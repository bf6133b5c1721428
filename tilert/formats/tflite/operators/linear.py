"""Matrix products."""

from tilert.formats.tflite.operators.windows import finish
from tilert.formats.tflite.registry import OpContext, imports
from tilert.graph.core import Value
from tilert.lowering import compose
from tilert.ops.base import require


@imports("FULLY_CONNECTED")
def fully_connected(
    _: OpContext,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    activation: str | None = None,
    keep_num_dims: bool = False,
) -> Value:
    require(weights.rank == 2, "its weights must be a matrix")
    rows = x if keep_num_dims else compose.reshape(x, (-1, weights.shape[1]))
    return finish(compose.matmul(rows, compose.transpose(weights)), bias, activation)


@imports("BATCH_MATMUL")
def batch_matmul(
    _: OpContext, a: Value, b: Value, *, adj_x: bool = False, adj_y: bool = False
) -> Value:
    require(min(a.rank, b.rank) >= 2, "its inputs need at least two axes")
    left = compose.move_axis(a, -1, -2) if adj_x else a
    return compose.matmul(left, compose.move_axis(b, -1, -2) if adj_y else b)
