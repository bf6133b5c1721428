"""Takes a segment out of a graph that is being traced, and tells which of its values to keep."""

from collections.abc import Container, Iterable, Iterator, Sequence

from tilert.errors import UnsupportedError
from tilert.graph.core import Graph, Value, ancestors
from tilert.graph.free_sizes import adopt_sizes
from tilert.ops.dummy import Dummy
from tilert.sizes import SizeTracker


def worth_keeping(graph: Graph, wanted: Sequence[Value], known: Container[Value]) -> list[Value]:
    """The values that computing `wanted` passes through, and that the rest of the trace needs."""
    computed = {x for x in ancestors(wanted, known) if x.constant is None and x not in known}
    if not computed:
        return []
    return [x for x in still_needed(graph, _Either(known, computed)) if x in computed]


def still_needed(graph: Graph, known: Container[Value]) -> list[Value]:
    """The values in the tracer's scopes and all that they depend on, back to those in `known`."""
    return ancestors([x for scope in graph.scopes for x in _values_in(scope.values())], known)


def extract(
    outputs: dict[str, Value], known: Container[Value], sizes: SizeTracker | None = None
) -> tuple[Graph, list[Value]]:
    """A graph of its own for `outputs`, and the known values that are its inputs.

    Constants are folded on the way: each becomes a leaf that holds its recipe. The graph gets a
    fork of the trace's `sizes`, so that what passes assume does not change the rest of the trace.
    """
    part, sources = Graph(), []
    copies: dict[Value, Value] = {}
    for value in ancestors(outputs.values(), known):
        part.current = value.nodes
        if value in known:
            taken = not value.name or value.name in part.inputs
            copies[value] = part.input(
                f"tensor#{value.serial}" if taken else value.name, value.spec
            )
            sources.append(value)
        elif value.constant:
            copies[value] = part.constant(value.constant)
        else:
            inputs = tuple([copies[source] for source in value.inputs])
            copies[value] = Value(part, value.spec, value.op, inputs)
    part.current = ()
    part.outputs = {name: copies[value] for name, value in outputs.items()}
    if sizes and sizes.values:
        adopt_sizes(part, sizes.fork())
    return part, sources


def stand_ins(values: Iterable[Value]) -> frozenset[str]:
    """The names of the unknown operators for which some of `values` are dummies."""
    return frozenset(x.op.stands_for for x in values if isinstance(x.op, Dummy)) - {""}


def refuse_stand_ins(unknown: frozenset[str]) -> None:
    if unknown:
        raise UnsupportedError(
            f"the outputs depend on {', '.join(sorted(unknown))}, which dummy nodes only stand in "
            "for. Ask for other tensors with outputs=, or supply the operator with custom_ops=."
        )


def _values_in(items: Iterable[object]) -> Iterator[Value]:
    """A scope may hold lists of values, such as what a loop has gathered so far."""
    for item in items:
        if isinstance(item, Value):
            yield item
        elif isinstance(item, Iterable):
            yield from _values_in(item)


class _Either:
    """The union of two containers, without copying either."""

    def __init__(self, first: Container[Value], second: Container[Value]) -> None:
        self._first, self._second = first, second

    def __contains__(self, value: object) -> bool:
        return value in self._first or value in self._second
