"""Arithmetic, comparisons and logic."""

from collections.abc import Callable
from functools import partial, reduce
from math import inf

from tilert.dtypes import BOOL, finite_range, is_half, kind
from tilert.formats.onnx.idioms import as_intended
from tilert.formats.onnx.registry import Context, imports
from tilert.graph.core import Value, elementwise
from tilert.lowering import compose, functions
from tilert.lowering.functions import from_table, widened
from tilert.ops.base import common_type, require

UNARY: dict[str, Callable[..., Value]] = {
    **from_table(Abs="abs", Neg="negative", Sign="sign", Not="not", BitwiseNot="not"),
    **from_table(Ceil="ceil", Floor="floor", Round="round", Sqrt="sqrt"),
    **from_table(Exp="exp", Expm1="expm1", Log="log", Log1p="log1p"),
    **from_table(Sin="sin", Cos="cos", Tan="tan", Asin="asin", Acos="acos", Atan="atan"),
    **from_table(Sinh="sinh", Cosh="cosh", Asinh="asinh", Acosh="acosh", Atanh="atanh"),
    **from_table(Relu="relu", Sigmoid="logistic", Tanh="tanh"),
    "Erf": lambda x: compose.cast(elementwise("erf", functions.real(x)), x.dtype),
    "IsNaN": lambda x: functions.not_equal(x, x),
    "Reciprocal": lambda x: 1 / x,
}

BINARY: dict[str, Callable[..., Value]] = {
    **from_table(Add="add", Sub="subtract", Mul="multiply"),
    **from_table(Equal="equal", Less="less", LessOrEqual="less_equal"),
    **from_table(And="and", Or="or", Xor="xor", BitwiseAnd="and", BitwiseOr="or", BitwiseXor="xor"),
    "Div": functions.divide,
    "Pow": functions.power,
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
}


@imports(*UNARY)
def unary(context: Context, x: Value) -> Value:
    return UNARY[context.op_type](x)


@imports(*BINARY)
def binary(context: Context, a: Value, b: Value) -> Value:
    return BINARY[context.op_type](a, b)


@imports("Mod")
def modulo(_: Context, a: Value, b: Value, *, fmod: int = 0) -> Value:
    require(fmod in (0, 1), f"fmod must be 0 or 1, not {fmod}")
    return elementwise("fmod" if fmod else "mod", a, b)


@imports("BitShift")
def bit_shift(_: Context, x: Value, places: Value, *, direction: str) -> Value:
    require(direction in ("LEFT", "RIGHT"), f'its direction cannot be "{direction}"')
    return elementwise(f"shift_{direction.lower()}", x, places)


@imports("IsInf")
def is_inf(_: Context, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    common_type("f", x.spec)
    x = widened(x)  # some narrow floats have no infinity to compare with
    if detect_negative and detect_positive:
        return elementwise("equal", elementwise("abs", x), inf)
    if detect_negative or detect_positive:
        return elementwise("equal", x, inf if detect_positive else -inf)
    return compose.full(x.graph, x.shape, False, BOOL)


@imports("Where")
def where(_: Context, condition: Value, yes: Value, no: Value) -> Value:
    return as_intended(functions.where(condition, yes, no))


@imports("Max", "Min")
def extreme(context: Context, first: Value, *others: Value) -> Value:
    function = "maximum" if context.op_type == "Max" else "minimum"
    return reduce(partial(elementwise, function), others, first)


@imports("Sum", "Mean")
def sum_or_mean(context: Context, first: Value, *others: Value) -> Value:
    common_type("fiu", first.spec, *(x.spec for x in others))
    total = functions.wide_sum(first, *others)
    y = total if context.op_type == "Sum" else total / (1 + len(others))
    return compose.cast(y, first.dtype)


@imports("Clip")
def clip(
    _: Context,
    x: Value,
    low: Value | None = None,
    high: Value | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
) -> Value:
    """A bound that is left out is the type's last finite number, so infinities are clipped too.

    A computed 16-bit float is float32 in a run, and so has the range of that type.
    """
    dtype = common_type("fiu", *(item.spec for item in (x, low, high) if item is not None))
    x = widened(x) if is_half(dtype) and x.op and not x.constant else x
    low, high = (
        None if item is None else compose.cast(compose.reshape(item, ()), x.dtype)
        for item in (low, high)
    )
    if kind(x.dtype) == "f":
        lowest, highest = finite_range(x.dtype)
        min, max = lowest if min is None else min, highest if max is None else max
    y = compose.clip(x, min if low is None else low, max if high is None else high)
    return compose.cast(y, dtype)
