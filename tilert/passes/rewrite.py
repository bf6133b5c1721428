"""The frame of a pass. Values never change, so a pass makes new ones only where it must."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tilert.graph.core import Graph, Value
from tilert.ops.base import Op

Rule: TypeAlias = Callable[[Value, list[Value]], Value | None]
"""From a value and its rewritten inputs to its replacement, or None to keep its operator."""


def users(graph: Graph) -> dict[Value, set[Value | None]]:
    """The computed values that read each value. None stands for the caller."""
    found: dict[Value, set[Value | None]] = defaultdict(set)
    for value in graph.computed():
        for source in value.inputs:
            found[source].add(value)
    for value in graph.outputs.values():
        found[value].add(None)
    return found


def rebuilt(value: Value, inputs: Sequence[Value]) -> Value:
    """The same operator on inputs of the same specs."""
    if tuple(inputs) == value.inputs:
        return value
    return Value(value.graph, value.spec, value.op, tuple(inputs))


def rewrite(graph: Graph, rule: Rule, only_with: type[Op] = Op) -> None:
    """Applies `rule` to each computed value in order, if any has an operator of that type."""
    values = graph.computed()
    if not any(issubclass(kind, only_with) for kind in {type(value.op) for value in values}):
        return
    new: dict[Value, Value] = {}
    for value in values:
        graph.current = value.nodes
        inputs = [new.get(source, source) for source in value.inputs]
        if (result := rule(value, inputs)) is None:
            result = rebuilt(value, inputs)
        assert result.spec == value.spec, f"a pass turned {value} into {result}"
        new[value] = result
    graph.current = ()
    graph.outputs = {name: new.get(value, value) for name, value in graph.outputs.items()}
