"""The quantised operators of the com.microsoft domain that ONNX Runtime's quantiser emits.

Each dequantises its inputs, does the work of a standard operator in float32, and quantises.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tilert.dtypes import FLOAT32
from tilert.formats.onnx.operators import windows
from tilert.formats.onnx.operators.linear import gemm
from tilert.formats.onnx.operators.reductions import over_rows
from tilert.formats.onnx.registry import Context, imports
from tilert.graph import activations, compose
from tilert.graph.core import Value, elementwise
from tilert.graph.functions import where
from tilert.graph.quantisation import dequantise, quantise
from tilert.ops.base import require


def _import_binary(op_type: str, function: str) -> None:
    @imports(f"com.microsoft::{op_type}")
    def binary(
        _: Context,
        a: Value,
        a_scale: Value,
        a_zero: Value | None,
        b: Value,
        b_scale: Value,
        b_zero: Value | None,
        y_scale: Value,
        y_zero: Value | None = None,
    ) -> Value:
        y = elementwise(function, dequantise(a, a_scale, a_zero), dequantise(b, b_scale, b_zero))
        return quantise(y, y_scale, y_zero, a.dtype)


_import_binary("QLinearAdd", "add")
_import_binary("QLinearMul", "multiply")


def _import_unary(op_type: str) -> Callable[[Callable[..., Value]], None]:
    """Registers a function of a context, a real tensor and attributes."""

    def register(function: Callable[..., Value]) -> None:
        @imports(f"com.microsoft::{op_type}", extends=function)
        def unary(
            context: Context,
            x: Value,
            x_scale: Value,
            x_zero: Value | None,
            y_scale: Value,
            y_zero: Value | None = None,
            **attributes: Any,
        ) -> Value:
            y = function(context, dequantise(x, x_scale, x_zero), **attributes)
            return quantise(y, y_scale, y_zero, x.dtype)

    return register


@_import_unary("QLinearSigmoid")
def sigmoid(_: Context, x: Value) -> Value:
    return elementwise("logistic", x)


@_import_unary("QLinearLeakyRelu")
def leaky_relu(_: Context, x: Value, *, alpha: float = 0.01) -> Value:
    return activations.leaky_relu(x, alpha)


@_import_unary("QLinearSoftmax")
def softmax(_: Context, x: Value, *, opset: int, axis: int = -1) -> Value:
    return over_rows(compose.softmax, x, axis, opset)


@_import_unary("QLinearGlobalAveragePool")
def global_average_pool(_: Context, x: Value, *, channels_last: int = 0) -> Value:
    return compose.reduce(x, "mean", range(1, x.rank - 1) if channels_last else range(2, x.rank))


@_import_unary("QLinearAveragePool")
def average_pool(
    context: Context,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    y = windows.average_pool(
        context,
        compose.move_axis(x, -1, 1) if channels_last else x,
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    return compose.move_axis(y, 1, -1) if channels_last else y


@imports("com.microsoft::QLinearConcat")
def concat(_: Context, y_scale: Value, y_zero: Value, *inputs: Value, axis: int) -> Value:
    require(inputs and len(inputs) % 3 == 0, "each tensor needs a scale and a zero point")
    real = map(dequantise, inputs[::3], inputs[1::3], inputs[2::3])
    return compose.concat([quantise(x, y_scale, y_zero, y_zero.dtype) for x in real], axis)


@imports("com.microsoft::QLinearWhere")
def choose(
    _: Context,
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    y = where(condition, dequantise(a, a_scale, a_zero), dequantise(b, b_scale, b_zero))
    return quantise(y, y_scale, y_zero, y_zero.dtype)


@imports("com.microsoft::QGemm")
def quantised_gemm(
    context: Context,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """`c` counts in the units of the product. Without a scale, the output is real."""
    rows, columns = dequantise(a, 1, a_zero), dequantise(b, 1, b_zero, axis=0 if transB else 1)
    bias = None if c is None else compose.cast(c, FLOAT32)
    sums = gemm(context, rows, columns, bias, transA=transA, transB=transB)
    y = dequantise(sums, a_scale * b_scale * alpha, axis=-1)
    if y_scale is None:
        return y
    return quantise(y, y_scale, y_zero, a.dtype if y_zero is None else y_zero.dtype)
