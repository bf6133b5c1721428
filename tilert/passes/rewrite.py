"""The frame of a pass. Values never change, so a pass makes new ones only where it must."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from tilert.graph.core import Graph, Value, ancestors

Rule: TypeAlias = Callable[[Value, list[Value]], Value | None]
"""From a value and its rewritten inputs to its replacement, or None to keep its operator."""


def computed(graph: Graph) -> list[Value]:
    """The values that a run computes, inputs first. Constants are folded: they count as given."""
    return [x for x in ancestors(graph.outputs.values()) if x.op and x.constant is None]


def users(graph: Graph, values: Iterable[Value]) -> dict[Value, set[Value | None]]:
    """Those of `values` that read each value. None stands for the caller."""
    found: dict[Value, set[Value | None]] = defaultdict(set)
    for value in values:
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


def rewrite(graph: Graph, rule: Rule, values: Iterable[Value] | None = None) -> None:
    """Applies `rule` to `values`, in order; by default to all that are computed."""
    new: dict[Value, Value] = {}
    for value in computed(graph) if values is None else values:
        graph.current = value.nodes
        inputs = [new.get(source, source) for source in value.inputs]
        result = rule(value, inputs)
        new[value] = rebuilt(value, inputs) if result is None else result
        assert new[value].spec == value.spec, f"a pass turned {value} into {new[value]}"
    graph.current = ()
    graph.outputs = {name: new.get(value, value) for name, value in graph.outputs.items()}
