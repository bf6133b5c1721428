"""Arithmetic, comparisons, activations and conversions."""

from collections.abc import Callable
from functools import partial

from tilert.builder import layers
from tilert.dtypes import FLOAT32, kind
from tilert.formats.tflite.registry import OpContext, Sees, imports
from tilert.graph.core import Value, elementwise
from tilert.lowering import activations, compose, functions
from tilert.lowering.functions import from_table
from tilert.ops.base import require


def activate(x: Value, activation: str | None) -> Value:
    if activation == "tanh":
        return elementwise("tanh", x)
    return layers.activate(x, activation=activation)


UNARY: dict[str, Callable[..., Value]] = {
    **from_table(ABS="abs", NEG="negative", SIGN="sign", LOGICAL_NOT="not"),
    **from_table(CEIL="ceil", FLOOR="floor", ROUND="round", SQRT="sqrt"),
    **from_table(EXP="exp", LOG="log", SIN="sin", COS="cos"),
    **from_table(RELU="relu", LOGISTIC="logistic", TANH="tanh"),
    "RELU6": partial(compose.clip, low=0, high=6),
    "RELU_0_TO_1": partial(compose.clip, low=0, high=1),
    "RELU_N1_TO_1": partial(compose.clip, low=-1, high=1),
    "ELU": activations.elu,
    "HARD_SWISH": activations.hard_swish,
    "RSQRT": lambda x: 1 / elementwise("sqrt", x),
    "SQUARE": lambda x: x * x,
}

BINARY: dict[str, Callable[..., Value]] = {
    **from_table(ADD="add", SUB="subtract", MUL="multiply", ATAN2="atan2"),
    **from_table(MAXIMUM="maximum", MINIMUM="minimum", FLOOR_MOD="mod"),
    **from_table(EQUAL="equal", LESS="less", LESS_EQUAL="less_equal"),
    **from_table(LOGICAL_AND="and", LOGICAL_OR="or", BITWISE_XOR="xor", RIGHT_SHIFT="shift_right"),
    "DIV": functions.divide,
    "FLOOR_DIV": lambda a, b: (
        elementwise("floor", a / b) if kind(a.dtype) == "f" else elementwise("floor_divide", a, b)
    ),
    "POW": functions.power,
    "PRELU": activations.leaky_relu,
    "SQUARED_DIFFERENCE": lambda a, b: UNARY["SQUARE"](a - b),
    "GREATER": lambda a, b: a > b,
    "GREATER_EQUAL": lambda a, b: a >= b,
    "NOT_EQUAL": functions.not_equal,
}

ON_INTEGERS = {"NEG", "MAXIMUM", "MINIMUM", "FLOOR_DIV", "FLOOR_MOD"}
"""LiteRT applies these to a quantised tensor's integers, as if it had no scale or zero point."""


@imports(*UNARY.keys() - ON_INTEGERS)
@imports(*UNARY.keys() & ON_INTEGERS, sees=Sees.STORED)
def unary(context: OpContext, x: Value) -> Value:
    return UNARY[context.operator.kind](x)


@imports(*BINARY.keys() - ON_INTEGERS)
@imports(*BINARY.keys() & ON_INTEGERS, sees=Sees.STORED)
def binary(context: OpContext, a: Value, b: Value, *, activation: str | None = None) -> Value:
    return activate(BINARY[context.operator.kind](a, b), activation)


@imports("ADD_N")
def add_n(_: OpContext, first: Value, *others: Value) -> Value:
    return sum(others, first)


@imports("LEAKY_RELU")
def leaky_relu(_: OpContext, x: Value, *, alpha: float = 0) -> Value:
    return activations.leaky_relu(x, alpha)


@imports("GELU")
def gelu(_: OpContext, x: Value, *, approximate: bool = False) -> Value:
    return activations.gelu(x, approximate=approximate)


@imports("SELECT", "SELECT_V2", sees=Sees.CELLS)
def select(context: OpContext, condition: Value, yes: Value, no: Value) -> Value:
    if context.operator.kind == "SELECT" and condition.rank == 1:  # it picks along the first axis
        condition = compose.unsqueeze(condition, range(1, yes.rank))
    return functions.where(condition, yes, no)


@imports("CAST", sees=Sees.STORED)
def cast(context: OpContext, x: Value) -> Value:
    return compose.convert(x, context.output_type)


@imports("QUANTIZE", "DEQUANTIZE")
def requantise(_: OpContext, x: Value) -> Value:
    """The quantisation of its input and output does the work. Float16 weights are widened."""
    require(kind(x.dtype) == "f", "its input is an integer without a scale")
    return compose.cast(x, FLOAT32)


@imports("DENSIFY", sees=Sees.STORED)
def densify(_: OpContext, x: Value) -> Value:
    """A sparse weight is made dense when it is read."""
    return x
