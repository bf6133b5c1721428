"""Constants, and operators that rearrange a tensor."""

from collections.abc import Sequence
from math import prod

from tilert.formats.onnx.registry import Context, imports
from tilert.graph import compose
from tilert.graph.constant import Constant
from tilert.graph.core import Value
from tilert.ops.base import require


@imports("Constant")
def constant(context: Context, *, value: Constant) -> Value:
    return context.graph.constant(value)


@imports("Identity")
def identity(_: Context, x: Value) -> Value:
    return x


@imports("Reshape")
def reshape(context: Context, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = context.integers(shape)
    if not allowzero:
        require(0 not in sizes[x.rank :], f"{sizes} copies the size of an axis that is not there")
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    return compose.reshape(x, sizes)


@imports("Flatten")
def flatten(_: Context, x: Value, *, axis: int = 1) -> Value:
    require(-x.rank <= axis <= x.rank, f"axis {axis} is out of range for {x.rank} axes")
    return compose.reshape(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))


@imports("Transpose")
def transpose(_: Context, x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return compose.transpose(x, perm)


@imports("Concat")
def concat(_: Context, *inputs: Value, axis: int) -> Value:
    return compose.concat(inputs, axis)
