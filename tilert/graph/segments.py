"""What to compute, and what to keep, when a trace stops to read data."""

from collections.abc import Container, Iterable, Iterator, Sequence

from tilert.errors import UnsupportedError
from tilert.graph.core import Graph, Value, ancestors
from tilert.ops.dummy import Dummy


def worth_keeping(graph: Graph, wanted: Sequence[Value], known: Container[Value]) -> list[Value]:
    """The values that computing `wanted` passes through, and that the rest of the trace needs."""
    computed = {x for x in ancestors(wanted, known) if x.constant is None and x not in known}
    if not computed:
        return []
    held = [x for scope in graph.scopes for x in _values_in(scope.values())]
    return [x for x in ancestors(held, _Either(known, computed)) if x in computed]


def refuse_stand_ins(values: Iterable[Value]) -> None:
    """Raises if any of `values` only stands in for an unknown operator."""
    unknown = {x.op.stands_for for x in values if isinstance(x.op, Dummy) and x.op.stands_for}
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
    def __init__(self, first: Container[Value], second: Container[Value]) -> None:
        self._first, self._second = first, second

    def __contains__(self, value: object) -> bool:
        return value in self._first or value in self._second
