"""Quantising and dequantising, where real = scale * (q - zero point).

Both are elementwise, so they fuse with their neighbours and fold for weights. A scale or zero point
is a Value, an array or a number. It has one element for the whole tensor; or one for each index
of `axis`; or several axes, which broadcast; or, with a `block` size, the tensor's shape but one
element for each block along `axis`.
"""

from collections.abc import Callable
from math import nextafter
from typing import Any

from tilert.dtypes import FLOAT32, FLOAT64, DType, finite_range, kind, working_type
from tilert.graph.constant import Derived, Literal
from tilert.graph.core import Value, elementwise
from tilert.lowering import compose
from tilert.lowering.compose import cast
from tilert.ops.base import common_type, replace_at, require
from tilert.ops.movers import Reshape
from tilert.region import ceil_div


def quantise(
    x: Value,
    scale: Any,
    zero_point: Any,
    dtype: DType,
    *,
    axis: int = 0,
    block: int = 0,
    precision: DType = FLOAT32,
    saturate: bool = True,
) -> Value:
    """Rounds `x` to the nearest step of `dtype`, with ties to even. It divides in `precision`.

    Integers always saturate; floats do so if `saturate` is set.
    """
    is_integer = kind(dtype) != "f"
    # float32 does not hold the bounds of a 32-bit integer.
    wide = FLOAT64 if is_integer and dtype.itemsize >= 4 else working_type(precision)

    def formula(x: Value, scale: Value, zero_point: Value | None = None) -> Value:
        steps = cast(x, precision)
        steps = cast(steps if _all_equal(scale, 1) else steps / cast(scale, precision), wide)
        steps = elementwise("round", steps) if is_integer else steps
        steps = steps if zero_point is None else steps + cast(zero_point, wide)
        return saturated(steps, dtype) if is_integer or saturate else cast(steps, dtype)

    return _with_parameters(formula, x, scale, zero_point, axis, block)


def dequantise(
    q: Value,
    scale: Any,
    zero_point: Any = None,
    dtype: DType = FLOAT32,
    *,
    axis: int = 0,
    block: int = 0,
) -> Value:
    """Returns the real numbers that `q` stands for, as `dtype`."""
    wide = working_type(dtype)
    if isinstance(q.constant, Literal) and q.dtype.itemsize == 1 and q.rank:
        # What is made of a Literal is computed at once. Passes find the integers in a recipe.
        q = q.graph.constant(Derived(q.spec, Reshape(q.shape), (q.constant,)))

    def formula(q: Value, scale: Value, zero_point: Value | None = None) -> Value:
        steps = cast(q, wide) if zero_point is None else cast(q, wide) - cast(zero_point, wide)
        return cast(steps if _all_equal(scale, 1) else steps * cast(scale, wide), dtype)

    return _with_parameters(formula, q, scale, zero_point, axis, block)


def saturated(x: Value, dtype: DType) -> Value:
    """Casts floats to `dtype`. Those beyond its range become its lowest or highest value."""
    low, high = finite_range(dtype)
    if float(high) > high:  # The top of a 64-bit integer rounds up, to a float that it cannot hold.
        high = nextafter(high, 0)
    return cast(compose.clip(x, low, high), dtype)


def _with_parameters(
    formula: Callable[..., Value],
    x: Value,
    scale: Any,
    zero_point: Any,
    axis: int,
    block: int,
) -> Value:
    """Calls `formula` with `x`, the scale and any zero point, shaped to broadcast together.

    With blocks of 4, an axis of 10 cells has 3 scales. Its first 8 cells are reshaped to (2, 4) and
    meet two scales as (2, 1). A second call gives the last 2 cells the third scale.
    """
    common_type("fiu", x.spec)
    require(block >= 0, f"its block size cannot be {block}")
    parameters = [scale] if zero_point is None else [scale, zero_point]
    given = [item if isinstance(item, Value) else x.graph.constant(item) for item in parameters]
    block = block if any(item.spec.size != 1 for item in given) else 0
    given = [_aligned(item, x, axis, block) for item in given]
    if len(given) > 1 and _all_equal(given[1], 0):
        del given[1]
    if not block:
        return formula(x, *given)
    axis = compose.axis_of(axis, x.rank)
    count = x.shape[axis] // block
    cells = compose.split(x, [count * block, -1], axis)
    full, rest = zip(*(compose.split(item, [count, -1], axis) for item in given), strict=True)
    blocks = compose.reshape(cells[0], (*x.shape[:axis], count, block, *x.shape[axis + 1 :]))
    result = formula(blocks, *(compose.unsqueeze(item, [axis + 1]) for item in full))
    result = compose.reshape(result, cells[0].shape)
    if count * block == x.shape[axis]:
        return result
    return compose.concat([result, formula(cells[1], *rest)], axis)


def _aligned(parameter: Value, x: Value, axis: int, block: int) -> Value:
    """Reshapes a scale or zero point so that its elements lie along `axis` of `x`."""
    if parameter.spec.size == 1 and not block:
        return compose.reshape(parameter, ())
    if parameter.rank > 1 and not block:
        fits = compose.stretches(parameter, x.shape)
        require(fits, f"a scale or zero point of shape {parameter.shape} needs a block size")
        return parameter
    axis = compose.axis_of(axis, x.rank)
    extent = x.shape[axis]
    expected = replace_at(x.shape, axis, ceil_div(extent, block)) if block else (extent,)
    require(
        parameter.shape == expected,
        f"a scale or zero point must have one element or shape {expected}, not {parameter.shape}",
    )
    if block:
        return parameter
    return compose.reshape(parameter, (extent,) + (1,) * (x.rank - 1 - axis))


def _all_equal(parameter: Value, number: int) -> bool:
    """Whether every element is known to equal `number`, without reading a weight from a file."""
    known = parameter.constant
    return isinstance(known, Literal) and bool((known.array().astype(FLOAT64) == number).all())
