"""Between real numbers and quantised ones: real = scale * (q - zero point).

All is elementwise, so it fuses with its neighbours, and folds for weights. A scale or zero point
is a Value, an array or a number. It has one element for the whole tensor; or one for each index
of `axis`; or several axes, which broadcast; or, with a `block` size, the tensor's shape but one
element for each block along `axis`.
"""

from collections.abc import Callable
from typing import Any

from tilert.dtypes import FLOAT32, FLOAT64, DType, finite_range, kind, working_type
from tilert.graph.constant import Literal
from tilert.graph.core import Value, elementwise
from tilert.lowering import compose
from tilert.lowering.compose import cast
from tilert.ops.base import common_type, replace_at, require
from tilert.region import Array, ceil_div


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
    """The nearest value of `dtype`, with ties to even. The division is done in `precision`.

    Integers always saturate; floats do so if `saturate` is set.
    """
    is_integer = kind(dtype) != "f"
    # float32 does not hold the bounds of a 32-bit integer.
    wide = FLOAT64 if is_integer and dtype.itemsize >= 4 else working_type(precision)

    def formula(x: Value, scale: Value, zero_point: Value | None = None) -> Value:
        steps = cast(x, precision)
        steps = cast(steps if _is_all(scale, 1) else steps / cast(scale, precision), wide)
        steps = elementwise("round", steps) if is_integer else steps
        steps = steps if zero_point is None else steps + cast(zero_point, wide)
        return saturated(steps, dtype) if is_integer or saturate else cast(steps, dtype)

    return _apply(formula, x, scale, zero_point, axis, block)


def dequantise(
    q: Value,
    scale: Any,
    zero_point: Any = None,
    dtype: DType = FLOAT32,
    *,
    axis: int = 0,
    block: int = 0,
) -> Value:
    """The real numbers that `q` stands for, as `dtype`."""
    wide = working_type(dtype)

    def formula(q: Value, scale: Value, zero_point: Value | None = None) -> Value:
        steps = cast(q, wide) if zero_point is None else cast(q, wide) - cast(zero_point, wide)
        return cast(steps if _is_all(scale, 1) else steps * cast(scale, wide), dtype)

    return _apply(formula, q, scale, zero_point, axis, block)


def dequantise_array(q: Array, scale: Any, zero_point: Any) -> Array:
    """As `dequantise`, for an array at hand, in float64. Scale and zero point broadcast."""
    return (q.astype(FLOAT64) - zero_point) * scale  # type: ignore[no-any-return]


def saturated(x: Value, dtype: DType) -> Value:
    """A cast of floats, in which those beyond the range of `dtype` become its ends."""
    return cast(compose.clip(x, *finite_range(dtype)), dtype)


def _apply(
    formula: Callable[..., Value],
    x: Value,
    scale: Any,
    zero_point: Any,
    axis: int,
    block: int,
) -> Value:
    """Calls `formula` with parameters that broadcast against the tensor, or against its parts."""
    common_type("fiu", x.spec)
    require(block >= 0, f"its block size cannot be {block}")
    parameters = [scale] if zero_point is None else [scale, zero_point]
    given = [item if isinstance(item, Value) else x.graph.constant(item) for item in parameters]
    block = block if any(item.spec.size != 1 for item in given) else 0
    given = [_fitted(item, x, axis, block) for item in given]
    if len(given) > 1 and _is_all(given[1], 0):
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


def _fitted(parameter: Value, x: Value, axis: int, block: int) -> Value:
    """With its elements along `axis` of `x`."""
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


def _is_all(parameter: Value, number: int) -> bool:
    """Whether it is known to be, without reading a weight."""
    known = parameter.constant
    return isinstance(known, Literal) and bool((known.array().astype(FLOAT64) == number).all())
