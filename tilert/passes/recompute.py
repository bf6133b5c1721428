"""Gives each reader its own copy of a value that is cheaper to compute again than to store.

An image that is cast to float and then centred is read on both sides of a global mean. With one
copy for each reader, only the original has to be kept while the mean is found.
"""

from tilert.graph.core import Graph, Value
from tilert.graph.patterns import function_of
from tilert.passes.rewrite import rewrite, users
from tilert.sizes import is_free, nominal

MIN_BYTES = 1 << 20
"""A tensor of fewer bytes costs little to store, so it is not copied. Its bits are the same,
so one with a free size simply counts as large."""
MIN_STATISTIC_CELLS = 16
"""An operand counts as a statistic, such as a mean, if each of its cells stands for this many."""
MAX_DEPTH = 3
"""The most operators that are copied for one reader. It bounds the growth of the graph."""


def recompute_cheap_values(graph: Graph) -> None:
    if not any(map(_is_cheap, graph.computed())):
        return
    readers = users(graph)
    cheap: dict[Value, bool] = {}
    """The rewritten values that are worth copying, and whether they have several readers."""

    def copy(value: Value, depth: int) -> Value:
        if value not in cheap or depth == MAX_DEPTH:
            return value
        inputs = tuple(copy(source, depth + 1) for source in value.inputs)
        twin = Value(value.graph, value.spec, value.op, inputs)
        twin.nodes, cheap[twin] = value.nodes, False
        return twin

    def rule(value: Value, inputs: list[Value]) -> Value | None:
        is_cheap = _is_cheap(value)
        own = {x: copy(x, 0) for x in dict.fromkeys(inputs) if cheap.get(x)}
        if not own and not is_cheap:
            return None
        result = Value(value.graph, value.spec, value.op, tuple(own.get(x, x) for x in inputs))
        if is_cheap:
            cheap[result] = len(readers[value]) > 1
        return result

    rewrite(graph, rule)


def _is_cheap(value: Value) -> bool:
    """Whether it is a widening cast, or a large tensor less a much smaller, computed statistic."""
    nbytes, function = value.spec.nbytes, function_of(value)
    if not function or not (is_free(nbytes) or nbytes >= MIN_BYTES):
        return False
    last = value.inputs[-1]
    if function == "subtract":
        covered = MIN_STATISTIC_CELLS * nominal(last.spec.size)
        return last.constant is None and covered <= nominal(value.spec.size)
    return function == "cast" and last.spec.nbytes < value.spec.nbytes
