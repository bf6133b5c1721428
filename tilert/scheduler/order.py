"""Puts a graph's nodes in an order in which each follows close on its inputs.

The walk is depth-first, so all that is left to choose is which input of a node comes first. That is
usually the deepest. One that is made of constants alone, such as a mask, comes last, and can then
pass straight into its reader.

The deepest first is wasteful for a running sum over the blocks of a network, `total + skip(block)`.
All blocks would run before any skip, and each would keep its tensor. The *frugal* order looks at
what each input keeps waiting: the tensors behind it that other parts of the graph read too. Inputs
that free earlier such tensors come first, and one that is larger than all of them comes last.
"""

from collections import defaultdict
from collections.abc import Sequence

from tilert.graph.core import Value


def depth_first(
    computed: Sequence[Value], outputs: Sequence[Value], *, frugal: bool
) -> list[Value]:
    """`computed` has the values that take work, inputs first."""
    depth: dict[Value, int] = {}
    generated: set[Value] = set()
    for value in computed:
        depth[value] = 1 + max([depth.get(source, 0) for source in value.inputs], default=0)
        if all(x.constant or x in generated for x in value.inputs):
            generated.add(value)
    waiting = _waiting([x for x in computed if x not in generated]) if frugal else {}

    def turn(x: Value) -> tuple[bool, int, int]:
        if frugal and sum(y.spec.nbytes for y in waiting.get(x, ())) >= max(x.spec.nbytes, 1):
            return False, max(depth[y] for y in waiting[x]), -depth[x]
        return True, x in generated, -depth[x]

    order: dict[Value, None] = {}
    pending = [(value, False) for value in reversed(outputs)]
    while pending:
        value, is_ready = pending.pop()
        if is_ready:
            order[value] = None
        elif value in depth and value not in order:
            pending.append((value, True))
            inputs = (x for x in value.inputs if x in depth)
            pending += [(x, False) for x in sorted(inputs, key=turn, reverse=True)]
    return list(order)


def _waiting(computed: Sequence[Value]) -> dict[Value, list[Value]]:
    """For each value, the nearest tensors behind it that something else reads too, or itself.

    With b = f(a), c = g(a) and d = b + c, that is a for each of a, b and c. For d there is none,
    since both readers of a lie on the way to it.
    """
    readers = defaultdict(set)
    for value in computed:
        for source in value.inputs:
            readers[source].add(value)
    behind: dict[Value, dict[Value, frozenset[Value]]] = {}
    """For each value, those tensors, with the readers of each that lie on the way to it."""
    for value in computed:
        found: dict[Value, frozenset[Value]] = {}
        pending = [(x, frozenset([value])) for x in set(value.inputs) if x in behind]
        for x, seen in pending:
            found[x] = found.get(x, frozenset()) | seen
            if len(found[x]) == len(readers[x]):  # All its readers lie on the way.
                del found[x]
                pending += behind[x].items()
        behind[value] = found
    return {x: [x] if len(readers[x]) > 1 else list(found) for x, found in behind.items()}
