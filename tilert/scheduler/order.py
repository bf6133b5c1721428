"""Puts a graph's nodes in an order in which each follows close on its inputs.

The walk is depth-first, so all that is left to choose is which input of a node comes first. An
input that is larger than the shared tensors it is made from, such as a mask, always comes last: it
can then pass straight into its reader. Of the others, the deepest usually comes first.

That is wasteful for a running sum over the blocks of a network, `total + skip(block 3)`. All blocks
would run before any skip, and each would keep its tensor. The *frugal* order finishes `total`
first, since that needs only the earlier blocks.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tilert.graph.core import Value


class _Ancestry(NamedTuple):
    """What lies behind a value. A *shared* tensor is computed from inputs, and has two readers."""

    depth: int = 0
    shared_depth: int = 0
    """The depth of the deepest shared tensor that it needs."""
    shared_bytes: int = 0
    """The bytes of the nearest shared tensors, which are kept until it has been computed."""
    reads_input: bool = False


def depth_first(
    computed: Sequence[Value], outputs: Sequence[Value], *, frugal: bool
) -> list[Value]:
    """`computed` has the values that take work, inputs first."""
    ancestry = _ancestries(computed)

    def turn(x: Value) -> tuple[bool, int, int]:
        depth, shared_depth, shared_bytes, reads_input = ancestry[x]
        if not frugal:
            return not reads_input, 0, -depth
        is_late = shared_bytes < x.spec.nbytes
        return is_late, 0 if is_late else shared_depth, -depth

    order: dict[Value, None] = {}
    pending = [(value, False) for value in reversed(outputs)]
    while pending:
        value, is_ready = pending.pop()
        if is_ready:
            order[value] = None
        elif value in ancestry and value not in order:
            pending.append((value, True))
            inputs = (x for x in value.inputs if x in ancestry)
            pending += [(x, False) for x in sorted(inputs, key=turn, reverse=True)]
    return list(order)


def _ancestries(computed: Sequence[Value]) -> dict[Value, _Ancestry]:
    readers = Counter(x for value in computed for x in set(value.inputs))
    found: dict[Value, _Ancestry] = {}
    for value in computed:
        sources = [found.get(x) or _Ancestry(reads_input=not x.constant) for x in set(value.inputs)]
        depths, shared_depths, nbytes, reads = zip(_Ancestry(), *sources, strict=True)
        depth, is_shared = max(depths) + 1, readers[value] > 1 and any(reads)
        if is_shared:
            found[value] = _Ancestry(depth, depth, value.spec.nbytes, True)
        else:
            found[value] = _Ancestry(depth, max(shared_depths), sum(nbytes), any(reads))
    return found
