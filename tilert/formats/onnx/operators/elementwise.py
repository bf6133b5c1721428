"""Arithmetic, comparisons and logic."""

from collections.abc import Callable
from functools import reduce
from math import inf

from tilert.dtypes import BOOL, finite_range, kind
from tilert.formats.onnx.registry import Context, imports
from tilert.graph.core import Value, elementwise
from tilert.kernels.numpy.elementwise import FUNCTIONS
from tilert.lowering import compose, functions
from tilert.lowering.functions import widened
from tilert.ops.base import common_type, require

ROWS = {
    "Abs": "abs",
    "Acos": "acos",
    "Acosh": "acosh",
    "Add": "add",
    "And": "and",
    "Asin": "asin",
    "Asinh": "asinh",
    "Atan": "atan",
    "Atanh": "atanh",
    "BitwiseAnd": "and",
    "BitwiseNot": "not",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "Ceil": "ceil",
    "Cos": "cos",
    "Cosh": "cosh",
    "Equal": "equal",
    "Exp": "exp",
    "Expm1": "expm1",
    "Floor": "floor",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Log": "log",
    "Log1p": "log1p",
    "Mul": "multiply",
    "Neg": "negative",
    "Not": "not",
    "Or": "or",
    "Relu": "relu",
    "Round": "round",
    "Sigmoid": "logistic",
    "Sign": "sign",
    "Sin": "sin",
    "Sinh": "sinh",
    "Sqrt": "sqrt",
    "Sub": "subtract",
    "Tan": "tan",
    "Tanh": "tanh",
    "Xor": "xor",
}
"""The operators that are one function of the table each."""


def _importer(function: str) -> Callable[..., Value]:
    def unary(_: Context, x: Value) -> Value:
        return elementwise(function, x)

    def binary(_: Context, a: Value, b: Value) -> Value:
        return elementwise(function, a, b)

    return unary if FUNCTIONS[function].arity == 1 else binary


for _op_type, _function in ROWS.items():
    imports(_op_type)(_importer(_function))


@imports("Div")
def divide(_: Context, a: Value, b: Value) -> Value:
    return functions.divide(a, b)


@imports("Reciprocal")
def reciprocal(_: Context, x: Value) -> Value:
    return 1 / x


@imports("Mod")
def modulo(_: Context, a: Value, b: Value, *, fmod: int = 0) -> Value:
    require(fmod in (0, 1), f"fmod must be 0 or 1, not {fmod}")
    return elementwise("fmod" if fmod else "mod", a, b)


@imports("Pow")
def power(_: Context, base: Value, exponent: Value) -> Value:
    return functions.power(base, exponent)


@imports("Erf")
def erf(_: Context, x: Value) -> Value:
    return compose.cast(elementwise("erf", functions.real(x)), x.dtype)


@imports("BitShift")
def bit_shift(_: Context, x: Value, places: Value, *, direction: str) -> Value:
    require(direction in ("LEFT", "RIGHT"), f'its direction cannot be "{direction}"')
    return elementwise(f"shift_{direction.lower()}", x, places)


@imports("Greater")
def greater(_: Context, a: Value, b: Value) -> Value:
    return a > b


@imports("GreaterOrEqual")
def greater_or_equal(_: Context, a: Value, b: Value) -> Value:
    return a >= b


@imports("IsNaN")
def is_nan(_: Context, x: Value) -> Value:
    return functions.not_equal(x, x)


@imports("IsInf")
def is_inf(_: Context, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    common_type("f", x.spec)
    x = widened(x)  # some narrow floats have no infinity to compare with
    if detect_negative and detect_positive:
        return elementwise("equal", elementwise("abs", x), inf)
    if detect_negative or detect_positive:
        return elementwise("equal", x, inf if detect_positive else -inf)
    return compose.expand(x.graph.constant(False, BOOL), x.shape)


@imports("Where")
def where(_: Context, condition: Value, yes: Value, no: Value) -> Value:
    return functions.where(condition, yes, no)


@imports("Max")
def maximum(_: Context, first: Value, *others: Value) -> Value:
    return reduce(lambda a, b: elementwise("maximum", a, b), others, first)


@imports("Min")
def minimum(_: Context, first: Value, *others: Value) -> Value:
    return reduce(lambda a, b: elementwise("minimum", a, b), others, first)


@imports("Sum")
def total(_: Context, first: Value, *others: Value) -> Value:
    return compose.cast(_wide_sum(first, *others), first.dtype)


@imports("Mean")
def mean(_: Context, first: Value, *others: Value) -> Value:
    return compose.cast(_wide_sum(first, *others) / (1 + len(others)), first.dtype)


def _wide_sum(first: Value, *others: Value) -> Value:
    common_type("fiu", first.spec, *(x.spec for x in others))
    return sum(map(widened, others), widened(first))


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
    """A bound that is left out is the type's last finite number, so infinities are clipped too."""
    if kind(x.dtype) == "f":
        lowest, highest = finite_range(x.dtype)
        min, max = lowest if min is None else min, highest if max is None else max
    return compose.clip(
        x,
        min if low is None else compose.reshape(low, ()),
        max if high is None else compose.reshape(high, ()),
    )
