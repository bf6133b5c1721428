"""Quantised operators. Products are written on steps from the zero point, as wide numbers.

`passes/integers.py` finds the bytes behind those again.
"""

from typing import Any

from tilert.dtypes import FLOAT32, INT32, UINT8, DType, bit_width, kind, type_name
from tilert.formats.importer import forwards
from tilert.formats.onnx.operators import windows
from tilert.formats.onnx.registry import Context, imports
from tilert.formats.onnx.tensors import dtype_of
from tilert.graph.core import Value, elementwise
from tilert.lowering import compose
from tilert.lowering.compose import cast
from tilert.lowering.functions import where
from tilert.lowering.quantisation import dequantise, quantise
from tilert.ops.base import common_type, require


@imports("QuantizeLinear", "com.microsoft::QuantizeLinear")
def quantize_linear(
    _: Context,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    implied = UINT8 if zero_point is None else zero_point.dtype
    dtype = dtype_of(output_dtype) if output_dtype else implied
    require(zero_point is None or dtype == implied, f"its zero point must be {type_name(dtype)}")
    return quantise(
        x,
        scale,
        zero_point,
        dtype,
        axis=_axis(axis, x),
        block=block_size,
        precision=dtype_of(precision) if precision else _real_type(scale),
        saturate=bool(saturate),
    )


@imports("DequantizeLinear", "com.microsoft::DequantizeLinear")
def dequantize_linear(
    _: Context,
    q: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = dtype_of(output_dtype) if output_dtype else _real_type(scale)
    return dequantise(q, scale, zero_point, dtype, axis=_axis(axis, q), block=block_size)


def _axis(axis: int, x: Value) -> int:
    """The default axis, 1, also stands for the only axis of a vector."""
    return 0 if axis == x.rank == 1 else axis


def _real_type(scale: Value) -> DType:
    """That of the scale, unless it is no type to compute in: an integer, or a bare exponent."""
    return scale.dtype if kind(scale.dtype) == "f" and scale.dtype.itemsize > 1 else FLOAT32


@imports("DynamicQuantizeLinear")
def dynamic_quantize_linear(_: Context, x: Value) -> tuple[Value, Value, Value]:
    low = compose.clip(compose.reduce(x, "min", None, keep=False), high=0)
    high = compose.clip(compose.reduce(x, "max", None, keep=False), low=0)
    scale = where(elementwise("equal", low, high), 1, (high - low) / 255)
    zero_point = quantise(-low, scale, None, UINT8)
    return quantise(x, scale, zero_point, UINT8), scale, zero_point


@imports("MatMulInteger")
def matmul_integer(
    _: Context, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    _require_bytes(a, b)
    require(min(a.rank, b.rank) > 0, "it does not take scalars")
    rows, columns = _steps(a, a_zero, -2, INT32), _steps(b, b_zero, -1, INT32)
    return compose.matmul(rows, columns)


@imports("QLinearMatMul")
def quantised_matmul(
    _: Context,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    sums = compose.matmul(_steps(a, a_zero, -2), _steps(b, b_zero, -1))
    real = dequantise(dequantise(sums, a_scale, axis=-2), b_scale, axis=-1)
    return quantise(real, y_scale, y_zero, y_zero.dtype, axis=-2)


@imports("ConvInteger")
@forwards(windows.read_window)
def conv_integer(
    _: Context,
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    group: int = 1,
    **attributes: Any,
) -> Value:
    _require_bytes(x, w)
    window = windows.read_window(x, w.shape[2:], **attributes)
    steps = _steps(x, x_zero, 1, INT32), _steps(w, w_zero, 0, INT32)
    image, filters = map(windows.channels_last, steps)
    return windows.channels_first(compose.conv(image, filters, window, group))


@imports("QLinearConv")
@forwards(windows.conv)
def quantised_conv(
    context: Context,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    **window: Any,
) -> Value:
    bias = None if bias is None else cast(bias, FLOAT32)
    sums = windows.conv(context, _steps(x, x_zero, 1), _steps(w, w_zero, 0), bias, **window)
    factor = compose.reshape(x_scale, ()) * w_scale / compose.reshape(y_scale, ())
    return quantise(dequantise(sums, factor, axis=1), 1, y_zero, y_zero.dtype, axis=1)


def _steps(q: Value, zero_point: Value | None, axis: int, dtype: DType = FLOAT32) -> Value:
    """q - zero point, so that padding with zeros is right."""
    if zero_point is not None:
        common_type("fiu", q.spec, zero_point.spec)
    return dequantise(q, 1, zero_point, dtype, axis=axis)


def _require_bytes(*inputs: Value) -> None:
    for x in inputs:
        require(bit_width(common_type("iu", x.spec)) == 8, "it takes 8-bit integers")
