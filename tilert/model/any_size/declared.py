"""The trace at the sizes that a file declares, and what can be learnt from it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from tilert.forking import cached_property
from tilert.graph.core import Node, Value, ancestors
from tilert.model.any_size.lineage import Lineage
from tilert.ops.elementwise import Elementwise
from tilert.ops.movers import Expand, Reshape, Transpose

NodeKey: TypeAlias = tuple[str, str, int]
"""A node's name and operator, and how many such came before it, as in the steps of a loop."""
Axis: TypeAlias = tuple[Value, int]

SMALLEST_MAP = 2
"""An axis this short may be the block of a pixel unshuffle, and tells nothing of a stride."""


class NodeKeys:
    """Gives a node the same key in every trace."""

    def __init__(self) -> None:
        self._seen: Counter[tuple[str, str]] = Counter()

    def next(self, node: Node) -> NodeKey:
        self._seen[name := (node.name, node.op)] += 1
        return *name, self._seen[name] - 1


class DeclaredTrace:
    """The Observer of the trace at the declared sizes, which ends where a shape depends on data."""

    def __init__(self) -> None:
        self.nodes: dict[NodeKey, Node] = {}
        self.resizes: dict[Value, tuple[int, ...]] = {}
        """The result of each node that is told its output's size, with the axes that it is told."""
        self._keys = NodeKeys()
        self._open: list[NodeKey] = []

    def enter(self, node: Node) -> None:
        self._open.append(self._keys.next(node))

    def leave(self, node: Node) -> None:
        self.nodes[self._open.pop()] = node

    def mark_resize(self, result: Value, axes: Iterable[int]) -> Value:
        """A copy of `result`, since a Resize that changes nothing here would leave no value."""
        marked = result.graph.add(Expand(result.shape), result)
        self.resizes[marked] = tuple(axes)
        return marked

    def stride_after(self, x: Value, axis: int) -> int:
        """The most that any later tensor divides an axis of `x` by."""
        lineage, extent = Lineage([x]), x.shape[axis]
        later = (y for node in self.nodes.values() for y in node.outputs if y.serial > x.serial)
        sizes = {
            size
            for y in later
            for n, size in enumerate(y.shape)
            if size > SMALLEST_MAP and lineage.roots(y, n) == {(0, axis)}
        }
        return max((extent // size for size in sizes if extent % size == 0), default=1)

    def is_pooled_at_once(self, x: Value) -> bool:
        return any(x in node.inputs and "pool" in node.op.lower() for node in self.nodes.values())

    @cached_property
    def joined(self) -> "EqualSizes":
        """The axes that must have one size for the model to work."""
        return EqualSizes(self._values, self.resizes)

    @cached_property
    def alike(self) -> "EqualSizes":
        """As `joined`, if a Resize that changes nothing at the declared size never does."""
        return EqualSizes(self._values, {})

    @cached_property
    def shuffles(self) -> dict[Value, set[int]]:
        """For each Reshape of a pixel shuffle or unshuffle, its axes that are lengths.

        Both are Reshape, Transpose, Reshape. They keep the rank and the batch, and each length
        stays on its axis, multiplied or divided by a block that is the minor factor:

            (1, 3, 64, 96) -> (1, 3, 32, 2, 48, 2) -> (1, 3, 2, 2, 32, 48) -> (1, 12, 32, 48)
        """
        found: dict[Value, set[int]] = defaultdict(set)
        for last in self._values:
            if isinstance(last.op, Reshape):
                moved = beneath_elementwise(last.inputs[0])
                if isinstance(moved.op, Transpose):
                    first = beneath_elementwise(moved.inputs[0])
                    for inner, outer in _shuffled_lengths(first, moved.op, last):
                        found[first].add(inner)
                        found[last].add(outer)
        return found

    @cached_property
    def _values(self) -> list[Value]:
        outputs = (y for node in self.nodes.values() for y in node.outputs)
        return [value for value in ancestors(outputs) if value.constant is None]


def beneath_elementwise(x: Value) -> Value:
    """What `x` is computed from cell by cell, as by the steps of quantising."""
    while isinstance(x.op, Elementwise):
        sources = [source for source in x.inputs if source.constant is None]
        if len(sources) != 1 or sources[0].shape != x.shape:
            break
        x = sources[0]
    return x


def _shuffled_lengths(first: Value, move: Transpose, last: Value) -> Iterator[tuple[int, int]]:
    """Each length's axis in `first`, and in `last`."""
    if not isinstance(first.op, Reshape) or not isinstance(last.op, Reshape):
        return
    start = first.inputs[0]
    if start.rank != last.rank or start.shape[:1] != last.shape[:1]:
        return
    merges = {move.order[run[0][0]]: run for run in last.op.runs(last.inputs[0].shape)}
    for sources, parts in first.op.runs(start.shape):
        merged, targets = merges.get(parts[0], ((), ()))
        if len(sources) == 1 and sources == targets and len(parts) + len(merged) == 3:
            yield parts[0], targets[0]


class EqualSizes:
    """Groups axes that have one size whatever the inputs' sizes are, by union and find.

    An axis is in the group of one that it follows cell for cell, as through a padded convolution.
    So the operands of a sum, and the other axes of a concatenation, are in one group.
    """

    def __init__(self, values: Iterable[Value], breaks: dict[Value, tuple[int, ...]]) -> None:
        """The axes in `breaks` follow nothing."""
        self._parents: dict[Axis, Axis] = {}
        origins: list[Axis] = []
        for value in values:
            derived = set(breaks.get(value, ()))
            for source, axis in _kept_axes(value):
                if axis not in breaks.get(value, ()):
                    self._parents[self.group(source)] = self.group((value, axis))
                    derived.add(axis)
            origins += [(value, axis) for axis in range(value.rank) if axis not in derived]
        self.anchored = set(map(self.group, origins))
        """The groups that get their size from somewhere else than `breaks`."""

    def group(self, axis: Axis) -> Axis:
        path = []
        while (parent := self._parents.get(axis, axis)) != axis:
            path.append(axis)
            axis = parent
        self._parents.update(dict.fromkeys(path, axis))
        return axis


def _kept_axes(x: Value) -> Iterator[tuple[Axis, int]]:
    """Each axis of an input whose size `x` keeps, and where. Size 1 might only be broadcast."""
    if x.op is None or not x.spec.size:
        return
    if isinstance(x.op, Reshape):
        for sources, targets in x.op.runs(x.inputs[0].shape):
            if len(sources) == len(targets) == 1:
                yield (x.inputs[0], sources[0]), targets[0]
        return
    for source, footprint in zip(x.inputs, x.op.footprint(x.spec, *x.input_specs), strict=True):
        for axis, follow in enumerate(footprint if source.constant is None else ()):
            if follow and 1 < source.shape[axis] == x.shape[follow.axis]:
                yield (source, axis), follow.axis
