"""Finds a layer norm among the means and elementwise steps that importers lower it to."""

from tilert.dtypes import FLOAT32
from tilert.graph.core import Graph, Value
from tilert.graph.patterns import Pattern, anything, constant, either, node, number_in
from tilert.ops.packed import LayerNorm
from tilert.ops.reductions import Reduce
from tilert.passes.reductions import LONG_REDUCTION
from tilert.passes.rewrite import replace_matches


def _row_mean(x: Pattern, name: str) -> Pattern:
    return node(Reduce, x, name=name, where=lambda y: y.op == Reduce("mean", (y.rank - 1,)))


def _suits_kernel(x: Value) -> bool:
    """The kernel takes a row whole, so a longer row is left to the blocks of a long reduction."""
    return x.dtype == FLOAT32 and x.spec.size > 0 < x.rank and x.shape[-1] <= LONG_REDUCTION


_X = anything("x", _suits_kernel)
_CENTRED = node("subtract", _X, _row_mean(_X, "mean"), name="centred")
_VARIANCE = _row_mean(node("multiply", _CENTRED, _CENTRED, name="squares"), "variance")
_EPSILON = constant("epsilon", lambda x: x.spec.size == 1)
_DEVIATION = node("sqrt", node("add", _VARIANCE, _EPSILON, name="shifted"), name="deviation")
_LAYER_NORM = either(
    node("divide", _CENTRED, _DEVIATION),
    node(
        "multiply", _CENTRED, node("divide", constant("", lambda x: number_in(x) == 1), _DEVIATION)
    ),
)
"""(x - mean) / sqrt(variance + epsilon), as a division or as a product with the inverse."""


def fuse_layer_norms(graph: Graph) -> None:
    def fused(value: Value, x: Value, epsilon: Value, **parts: Value) -> Value:
        if value.rank != x.rank:  # one of the constants has added axes
            return value
        nodes = [*(each for part in parts.values() for each in part.nodes), *graph.current]
        graph.current = tuple(dict.fromkeys(nodes))
        return graph.add(LayerNorm(number_in(epsilon) or 0.0), x)

    replace_matches(graph, _LAYER_NORM, fused, only_with=Reduce)
