"""What a trace at other sizes knows: each node's twin, which axes are freed, what is stored."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NoReturn, Protocol

import numpy as np

from tilert.errors import ModelError
from tilert.graph.constant import Literal
from tilert.graph.core import Graph, Node, Value, ancestors, show_nodes
from tilert.model.any_size.declared import Axis, DeclaredTrace, NodeKeys
from tilert.model.any_size.lineage import Lineage, Roots
from tilert.ops.elementwise import Elementwise
from tilert.ops.indexing import Gather
from tilert.ops.movers import Concat, Expand, Reshape, Slice, Transpose
from tilert.region import Array, Shape

SMALL_COUNT = 4
"""Numbers up to this are taken for axes, blocks or colours, even where a size equals them."""


class Checks(Protocol):
    """What looks at each finished node. See `refusals.py`."""

    def check(self, trace: "Retrace", node: Node, twin: Node) -> None:
        """Is called for each node that has a twin, unless a rule has asked for that twin."""

    def pass_on(self, node: Node) -> None:
        """Is called for every node, after `check`."""


class Retrace:
    """The Observer of a trace at other sizes. It compares each node with its declared twin."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Value],
        declared_shapes: Sequence[Shape],
        declared: DeclaredTrace,
        checks: Checks,
    ) -> None:
        self.declared, self.lineage = declared, Lineage(inputs)
        self.input_sizes = {
            (number, axis): sizes
            for number, (shape, x) in enumerate(zip(declared_shapes, inputs, strict=True))
            for axis, sizes in enumerate(zip(shape, x.shape, strict=True))
        }
        """For each axis of an input, its declared size and its size now."""
        self.joined_sizes: dict[Axis, int] = {}
        self.alike_sizes: dict[Axis, int] = {}
        """The size now of each group of `declared.joined` and `declared.alike` met so far."""
        self.stale: dict[tuple[int, int], set[int]] = defaultdict(set)
        """By rank and axis, the declared sizes of the tensors so far that have another now."""
        self.latest: dict[tuple[int, int], Value] = {}
        """By rank and axis, the last such tensor."""
        self._graph, self._checks, self._keys = graph, checks, NodeKeys()
        self._changed = {root for root, (old, new) in self.input_sizes.items() if old != new}
        self._open: list[tuple[Node, Node | None]] = []
        self._twins: dict[Value, Value] = {}
        self._computed: dict[Value, Array] = {}
        """For constants with cells that come from a freed size: which cells, or True for all."""
        self._settled: set[Node] = set()

    def enter(self, node: Node) -> None:
        name, op, count = self._keys.next(node)
        nodes = self.declared.nodes  # a loop may now take more steps than it did
        twin = nodes.get((name, op, count)) or nodes.get((name, op, 0))
        twin = twin if twin and _ranks(twin.inputs) == _ranks(node.inputs) else None
        self._open.append((node, twin))
        if twin:
            self._pair(node.inputs, twin.inputs)

    def leave(self, node: Node) -> None:
        twin = self._open[-1][1]
        if twin and _ranks(twin.outputs) == _ranks(node.outputs):
            self._pair(node.outputs, twin.outputs)
            if node not in self._settled:
                self._checks.check(self, node, twin)
        self._checks.pass_on(node)
        self._pass_on_computed(node)
        self._open.pop()

    def twin(self) -> Node | None:
        """The twin of the node being traced. The caller takes the node over from `refusals.py`.

        There is none beyond a shape that depends on data, or in a branch that was not taken.
        """
        node, twin = self._open[-1]
        self._settled.add(node)
        return twin if twin and twin.inputs and twin.outputs else None

    def freed_roots(self, x: Value, axis: int) -> Roots:
        return self.lineage.roots(x, axis) & self._changed

    def is_freed(self, x: Value, axis: int) -> bool:
        """A freed axis may still have its declared size, as 63 and 64 rows both halve to 32."""
        was = self._twins.get(x, x).shape[axis]
        return was != x.shape[axis] or bool(self.freed_roots(x, axis))

    def is_stale(self, number: int) -> bool:
        """Whether it was the size of some tensor so far, which has another now."""
        return number > SMALL_COUNT and any(number in sizes for sizes in self.stale.values())

    def is_stored(self, x: Value) -> bool:
        return x.constant is not None and x not in self._computed

    def computed_cells(self, x: Value, count: int) -> list[bool]:
        cells = self._computed.get(x, np.bool_(x.constant is None))
        return list(map(bool, cells.flat)) if cells.size == count else [bool(cells.any())] * count

    def mark_computed(self, sizes: Value, x: Value, axes: Sequence[int]) -> None:
        """`sizes` has a cell for each of these axes of `x`, or one for them all."""
        cells = np.array([self.is_freed(x, axis) for axis in axes], bool)
        self._mark(sizes, cells if sizes.rank else np.array(cells.any()))

    def note(self, text: str) -> None:
        """Records how a stored number was read, for `tilert inspect`."""
        node = self._open[-1][0]
        self._graph.notes.append(f"{show_nodes([node])}: {text}")

    def refuse(self, what: str) -> NoReturn:
        raise ModelError(
            f"{what} is stored for the size that the model was exported at, and any_size cannot "
            "tell what it is now. Export the model with free sizes, or at the size that you need. "
            "Or drop any_size, and run it on patches of its own size: --patch model, or "
            'tilert.predict(..., patch="model").'
        )

    def _pair(self, values: Iterable[Value], twins: Iterable[Value]) -> None:
        declared = self.declared
        for x, twin in zip(values, twins, strict=True):
            self._twins[x] = twin
            for axis, (size, was) in enumerate(zip(x.shape, twin.shape, strict=True)):
                if size != was:
                    self.stale[x.rank, axis].add(was)
                    self.latest[x.rank, axis] = x
                if declared.resizes and x.constant is None:
                    self.joined_sizes[declared.joined.group((twin, axis))] = size
                    self.alike_sizes[declared.alike.group((twin, axis))] = size

    def _pass_on_computed(self, node: Node) -> None:
        """Follows computed cells through the arithmetic on shapes, a cell at a time."""
        sources = {x for x in node.inputs if x in self._computed}
        for y in node.outputs if sources else ():
            if y.constant is None or y in self._computed:
                continue
            values = ancestors([y], set(node.inputs), folded=False)
            for value in values:
                is_reached = any(source in self._computed for source in value.inputs)
                if is_reached and value not in node.inputs:
                    self._mark(value, self._derive_computed(value))
            if not sources <= set(values):  # it was read, as the limit of a Range is
                self._computed[y] = np.array(True)

    def _mark(self, x: Value, cells: Array) -> None:
        if cells.any():
            self._computed[x] = cells

    def _derive_computed(self, x: Value) -> Array:
        """The operators that only move cells move the marks in the same way."""
        if x.op is None or not all(isinstance(v.constant, Literal) for v in (x, *x.inputs)):
            return np.array(True)
        marks = [np.broadcast_to(self._computed.get(v, False), v.shape) for v in x.inputs]
        if isinstance(x.op, Concat | Expand | Reshape | Slice | Transpose):
            return x.op.evaluate(*marks)
        if isinstance(x.op, Elementwise):
            return np.asarray(np.any(np.broadcast_arrays(*marks), axis=0))
        if isinstance(x.op, Gather) and not any(mark.any() for mark in marks[1:]):
            return x.op.evaluate(marks[0], *self._graph.read(*x.inputs[1:]))
        return np.array(True)


def _ranks(values: Iterable[Value]) -> list[int]:
    return [x.rank for x in values]
