"""Tidies the statistics of a normalisation that a model spells out.

`(x - x.mean()) / x.std()` is exported with two means and two differences, and
`x / norm.expand_as(x)` with a copy of the norm for every cell. Each is a needless pass over `x`.
"""

from collections.abc import Hashable

from tilert.graph.core import Graph, Value, nodes_of
from tilert.ops.base import broadcast_shapes
from tilert.ops.elementwise import Elementwise
from tilert.ops.movers import Expand
from tilert.ops.reductions import Reduce
from tilert.passes.rewrite import rebuilt, rewrite


def share_statistics(graph: Graph) -> None:
    known: dict[Hashable, Value] = {}

    def rule(value: Value, inputs: list[Value]) -> Value | None:
        if not isinstance(op := value.op, Reduce | Elementwise):
            return None
        if isinstance(op, Elementwise) and any(isinstance(x.op, Expand) for x in inputs):
            small = [x.inputs[0] if isinstance(x.op, Expand) else x for x in inputs]
            if broadcast_shapes(*(x.shape for x in small)) == value.shape:
                return value.graph.add(op, *small)
        if isinstance(op, Reduce) or isinstance(inputs[-1].op, Reduce):
            first = known.setdefault((op, *inputs), rebuilt(value, inputs))
            first.nodes = nodes_of([first, value])
            return first
        return None

    rewrite(graph, rule, only_with=Reduce)
