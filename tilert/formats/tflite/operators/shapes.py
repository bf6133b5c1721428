"""Operators that rearrange, join and divide tensors."""

from collections.abc import Sequence

from tilert.formats.tflite.operators.elementwise import activate
from tilert.formats.tflite.registry import Context, Sees, imports
from tilert.graph import compose
from tilert.graph.core import Value
from tilert.ops.base import require


@imports("RESHAPE", sees=Sees.CELLS)
def reshape(
    context: Context, x: Value, shape: Value | None = None, *, new_shape: Sequence[int] = ()
) -> Value:
    if shape is not None and shape.rank == 1:
        (sizes,) = context.integers(shape)
    else:
        sizes = [] if list(new_shape) == [0] else list(new_shape)  # how old files wrote a scalar
    return compose.reshape(x, sizes)


@imports("SQUEEZE", sees=Sees.CELLS)
def squeeze(_: Context, x: Value, *, squeeze_dims: Sequence[int] = ()) -> Value:
    axes = {compose.axis_of(axis, x.rank) for axis in squeeze_dims}
    return compose.squeeze(x, sorted(axes) or [axis for axis, n in enumerate(x.shape) if n == 1])


@imports("TRANSPOSE", sees=Sees.CELLS)
def transpose(context: Context, x: Value, order: Value) -> Value:
    require(order.spec.size == x.rank, f"its order must name {x.rank} axes")
    return compose.transpose(x, *context.integers(order))


@imports("CONCATENATION", sees=Sees.CELLS)
def concatenation(
    _: Context, *values: Value, axis: int = 0, activation: str | None = None
) -> Value:
    return activate(compose.concat(values, axis), activation)
