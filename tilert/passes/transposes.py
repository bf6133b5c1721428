"""Moves transposes toward the outputs until they cancel.

Every value is kept with its axes in whichever order came cheapest, and is transposed only for an
operator that insists on another. Between two convolutions of a channels-first model:

    old value                         is held as    which is its transpose by
    c = conv(x)                       c             (0, 1, 2, 3)
    t = transpose(c, (0, 3, 1, 2))    c             (0, 2, 3, 1)
    r = relu(t)                       relu(c)       (0, 2, 3, 1)
    u = transpose(r, (0, 2, 3, 1))    relu(c)       (0, 1, 2, 3)
"""

from tilert.graph.core import Graph, Value
from tilert.lowering import compose
from tilert.ops.movers import Reshape, Transpose
from tilert.passes.rewrite import rebuilt, reshaped
from tilert.region import Shape
from tilert.sizes import nominal


def cancel_transposes(graph: Graph) -> None:
    layouts = _Layouts()
    for value in graph.computed():
        graph.current = value.nodes
        layouts.add(value)
    for name, value in graph.outputs.items():
        graph.current = value.nodes
        graph.outputs[name] = layouts.arranged(value)
        assert graph.outputs[name].spec == value.spec
    graph.current = ()


class _Layouts:
    """Builds the new graph, and knows in which order of axes it holds each old value."""

    def __init__(self) -> None:
        self._stored: dict[Value, tuple[Value, Shape]] = {}
        """For an old value, a new one and an order, such that new = old.transpose(order)."""
        self._arranged: dict[tuple[Value, Shape], Value] = {}
        """The transposes made so far, so that readers who want one order share one."""

    def add(self, value: Value) -> None:
        op, plain = value.op, tuple(range(value.rank))
        assert op is not None
        if isinstance(op, Transpose):
            stored, order = self._find(value.inputs[0])
            self._stored[value] = stored, tuple(op.order.index(axis) for axis in order)
        elif isinstance(op, Reshape):
            self._stored[value] = self._reshape(op, value.inputs[0])
        elif (order := self._preferred_order(value)) != plain and (permuted := op.permuted(order)):
            inputs = [self.arranged(source, order) for source in value.inputs]
            self._stored[value] = value.graph.add(permuted, *inputs), order
        else:
            self._stored[value] = rebuilt(value, [self.arranged(x) for x in value.inputs]), plain

    def arranged(self, value: Value, order: Shape | None = None) -> Value:
        """`value.transpose(order)`, after broadcasting has added any missing axes."""
        stored, held = self._find(value)
        order = tuple(range(value.rank)) if order is None else order
        if order == held:
            return stored
        added = len(order) - len(held)
        held = (*range(added), *(axis + added for axis in held))
        moves = tuple(held.index(axis) for axis in order)
        if (stored, moves) not in self._arranged:
            self._arranged[stored, moves] = _transposed(stored, moves)
        return self._arranged[stored, moves]

    def _find(self, value: Value) -> tuple[Value, Shape]:
        return self._stored.get(value) or (value, tuple(range(value.rank)))

    def _preferred_order(self, value: Value) -> Shape:
        """The order of the largest input. Of equals, the latest one decides.

        What is made of constants alone has its axes of size 1 first, so that its rows are long.
        """
        peers = [x for x in value.inputs if x.constant is None and x.rank == value.rank]
        if not peers:
            has_short_rows = value.shape[-1:] == (1,)
            key = (lambda axis: value.shape[axis] > 1) if has_short_rows else None
            return tuple(sorted(range(value.rank), key=key))
        return self._find(max(peers, key=lambda x: (nominal(x.spec.size), x.serial)))[1]

    def _reshape(self, op: Reshape, source: Value) -> tuple[Value, Shape]:
        """Reshapes in the stored order, if the axes that merge are neighbours there, too."""
        stored, held = self._find(source)
        plain = tuple(range(len(op.shape)))
        axes = [axis for axis in held if source.shape[axis] != 1]
        if axes == sorted(axes) or source.spec.size == 0:
            return reshaped(stored, op.shape), plain
        runs = sorted(op.runs(source.shape), key=lambda run: axes.index(run[0][0]))
        if axes != [axis for sources, _ in runs for axis in sources]:
            return reshaped(self.arranged(source), op.shape), plain
        units = [axis for axis in plain if op.shape[axis] == 1]
        order = (*units, *(axis for _, targets in runs for axis in targets))
        return reshaped(stored, tuple(op.shape[axis] for axis in order)), order


def _transposed(x: Value, order: Shape) -> Value:
    """Transposes `x`. Where only axes of size 1 move, a reshape does that without a copy."""
    shape = (1,) * (len(order) - x.rank) + x.shape
    moved = [axis for axis in order if shape[axis] != 1]
    if moved == sorted(moved):
        return reshaped(x, tuple(shape[axis] for axis in order))
    return compose.transpose(reshaped(x, shape), order)
