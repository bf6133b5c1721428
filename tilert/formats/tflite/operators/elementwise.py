"""Arithmetic, activations and conversions."""

from tilert.formats.tflite.registry import Context, imports
from tilert.graph import compose, layers
from tilert.graph.core import Value, elementwise

ARITHMETIC = {"ADD": "add", "SUB": "subtract", "MUL": "multiply", "DIV": "divide"}
ACTIVATIONS = {"RELU": "relu", "RELU6": "relu6", "RELU_N1_TO_1": "relu1", "TANH": "tanh"}


def activate(x: Value, activation: str | None) -> Value:
    if activation == "tanh":
        return elementwise("tanh", x)
    return layers.activate(x, activation=activation)


@imports(*ARITHMETIC)
def arithmetic(context: Context, a: Value, b: Value, *, activation: str | None = None) -> Value:
    return activate(elementwise(ARITHMETIC[context.operator.kind], a, b), activation)


@imports(*ACTIVATIONS)
def activation(context: Context, x: Value) -> Value:
    return activate(x, ACTIVATIONS[context.operator.kind])


@imports("LOGISTIC")
def logistic(_: Context, x: Value) -> Value:
    return elementwise("logistic", x)


@imports("SOFTMAX")
def softmax(_: Context, x: Value, *, beta: float = 0) -> Value:
    return compose.softmax(x if beta == 1 else x * beta, -1)
