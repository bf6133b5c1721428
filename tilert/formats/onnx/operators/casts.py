"""Changes of element type."""

from math import nan

from tilert.dtypes import BOOL, FLOAT64, INT64, UINT8, DType, bit_width, finite_range, kind
from tilert.formats.onnx.registry import Context, imports
from tilert.formats.onnx.tensors import dtype_of
from tilert.graph.core import Value, elementwise
from tilert.lowering import compose
from tilert.lowering.functions import real, where
from tilert.lowering.quantisation import saturated
from tilert.lowering.text import format_numbers, parse_numbers
from tilert.ops.base import require
from tilert.ops.reinterpret import Reinterpret

_FRACTION = 2**52 - 1
"""The bits of a float64 below its exponent."""
_CARRIES = {"down": 0, "nearest": 2**51, "up": _FRACTION}
"""What to add to those bits, so that the numbers that round up carry into the exponent."""


@imports("Cast")
def cast(_: Context, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return _converted(x, dtype_of(to), saturate, round_mode)


@imports("CastLike")
def cast_like(
    _: Context, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up"
) -> Value:
    return _converted(x, like.dtype, saturate, round_mode)


@imports("BitCast")
def bit_cast(_: Context, x: Value, *, to: int) -> Value:
    dtype = dtype_of(to)
    if dtype == BOOL and bit_width(x.dtype) == 8:  # a bool in memory is 0 or 1, nothing else
        return compose.cast(_reinterpreted(x, UINT8), BOOL)
    return _reinterpreted(x, dtype)


def _converted(x: Value, dtype: DType, saturate: int, round_mode: str) -> Value:
    if x.dtype == dtype:
        return x
    if kind(dtype) == "t":
        return format_numbers(x)
    if kind(x.dtype) == "t":
        x = parse_numbers(x, dtype if kind(dtype) in "iu" else FLOAT64)
    if dtype.name == "float8_e8m0fnu":
        return _power_of_two(x, dtype, saturate, round_mode)
    if dtype.name.startswith("float8") and saturate:
        return saturated(real(x), dtype)
    return compose.convert(x, dtype)


def _power_of_two(x: Value, dtype: DType, saturate: int, round_mode: str) -> Value:
    """A cast to a type that has only an exponent."""
    require(round_mode in _CARRIES, f'round_mode cannot be "{round_mode}"')
    size, (low, high) = elementwise("abs", compose.cast(x, FLOAT64)), finite_range(dtype)
    inside = compose.clip(size, low, high)
    bits = elementwise("and", _reinterpreted(inside, INT64) + _CARRIES[round_mode], ~_FRACTION)
    is_number = elementwise("equal", size, size if saturate else inside)
    return compose.cast(where(is_number, _reinterpreted(bits, FLOAT64), nan), dtype)


def _reinterpreted(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else x.graph.add(Reinterpret(x.dtype, dtype), x)
