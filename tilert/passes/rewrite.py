"""The walk over a graph that passes share. A value never changes, so a pass makes new ones."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tilert.graph.core import Graph, Value
from tilert.graph.patterns import Pattern, match
from tilert.lowering import compose
from tilert.ops.base import Op
from tilert.ops.movers import Reshape
from tilert.region import Shape

Rule: TypeAlias = Callable[[Value, list[Value]], Value | None]
"""Given a value and its rewritten inputs, returns its replacement, or None to keep its operator."""


def users(graph: Graph) -> dict[Value, set[Value | None]]:
    """The computed values that read each value. None stands for the caller, who reads outputs."""
    found: dict[Value, set[Value | None]] = defaultdict(set)
    for value in graph.computed():
        for source in value.inputs:
            found[source].add(value)
    for value in graph.outputs.values():
        found[value].add(None)
    return found


def rebuilt(value: Value, inputs: Sequence[Value]) -> Value:
    """The operator of `value`, applied to other inputs of the same shapes and types."""
    if tuple(inputs) == value.inputs:
        return value
    return Value(value.graph, value.spec, value.op, tuple(inputs))


def reshaped(x: Value, shape: Shape) -> Value:
    """Reshapes `x`, passing over a reshape that made it."""
    if x.shape == shape:
        return x
    return compose.reshape(x.inputs[0] if isinstance(x.op, Reshape) else x, shape)


def rewrite(graph: Graph, rule: Rule, only_with: type[Op] = Op) -> None:
    """Applies `rule` to each computed value, inputs first.

    A graph without any operator of the class `only_with` is left alone, which saves the walk.
    """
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


def replace_matches(
    graph: Graph, pattern: Pattern, replacement: Callable[..., Value], only_with: type[Op]
) -> None:
    """Replaces each value that matches with `replacement(value, **the pattern's names)`."""

    def rule(value: Value, inputs: list[Value]) -> Value:
        found = match(pattern, value := rebuilt(value, inputs))
        return value if found is None else replacement(value, **found)

    rewrite(graph, rule, only_with)
