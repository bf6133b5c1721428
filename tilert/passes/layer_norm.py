"""Recognises a layer norm among the means and elementwise steps that it was lowered to."""

from tilert.dtypes import FLOAT32
from tilert.graph.core import Graph, Value
from tilert.ops.elementwise import Elementwise
from tilert.ops.packed import LayerNorm
from tilert.ops.reductions import Reduce
from tilert.passes.reductions import LONG
from tilert.passes.rewrite import rewrite


def fuse_layer_norms(graph: Graph) -> None:
    def rule(value: Value, inputs: list[Value]) -> Value | None:
        if (
            value.dtype != FLOAT32
            or not value.spec.size
            or not value.rank
            or value.shape[-1] > LONG
        ):
            return None
        match _function(value), inputs:
            case "divide", [centred, spread]:
                return _standardised(centred, spread)
            case "multiply", [centred, inverse] if _function(inverse) == "divide":
                one, spread = inverse.inputs
                return _standardised(centred, spread) if _number(one, centred) == 1 else None
        return None

    rewrite(graph, rule, only_with=Reduce)


def _standardised(centred: Value, spread: Value) -> Value | None:
    """If `centred` is x - mean(x), and `spread` is sqrt(mean(centred ** 2) + a constant)."""
    if (_function(centred), _function(spread)) != ("subtract", "sqrt"):
        return None
    (x, mean), (shifted,) = centred.inputs, spread.inputs
    if _function(shifted) != "add" or _averaged(mean) is not x:
        return None
    variance, epsilon = shifted.inputs
    squares = _averaged(variance)
    if squares is None or _function(squares) != "multiply" or squares.inputs != (centred, centred):
        return None
    number = _number(epsilon, x)
    if number is None:
        return None
    parts = mean, centred, squares, variance, shifted, spread
    nodes = [*(node for part in parts for node in part.nodes), *x.graph.current]
    x.graph.current = tuple(dict.fromkeys(nodes))
    return x.graph.add(LayerNorm(number), x)


def _function(value: Value) -> str:
    return value.op.program[0].function if isinstance(value.op, Elementwise) else ""


def _averaged(value: Value) -> Value | None:
    """What it is the mean of, along the last axis."""
    return value.inputs[0] if value.op == Reduce("mean", (value.rank - 1,)) else None


def _number(value: Value, beside: Value) -> float | None:
    """A constant of one element, which adds no axes to `beside`."""
    if value.constant is None or value.spec.size != 1 or value.rank > beside.rank:
        return None
    return float(value.constant.array().item())
