"""Arithmetic and activations."""

from tilert.formats.onnx.registry import Context, imports
from tilert.graph import compose
from tilert.graph.core import Value, elementwise


def _import_function(op_type: str, function: str) -> None:
    @imports(op_type)
    def apply(_: Context, *inputs: Value) -> Value:
        return elementwise(function, *inputs)


for _op_type, _function in {
    "Add": "add",
    "Mul": "multiply",
    "Relu": "relu",
    "Sigmoid": "logistic",
    "Sub": "subtract",
    "Tanh": "tanh",
}.items():
    _import_function(_op_type, _function)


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
    return compose.clip(x, min if low is None else low, max if high is None else high)
