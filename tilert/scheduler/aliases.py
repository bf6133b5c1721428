"""Decides which tensors have memory of their own, and which lie inside another's.

A slice or a reshape is a view of its input, and the inputs of a concatenation are computed
straight into its output. Either way no work is left. Native kernels need a last stride of 1, so a
tensor that would have another is copied after all. With x of shape (4, 8):

    value                     owner    offset    strides    work
    a = relu(x)               y        0         (16, 1)    a kernel
    b = tanh(x)               y        8         (16, 1)    a kernel
    y = concat(a, b, axis=1)  y        0         (16, 1)    none
    z = y[1:3]                y        16        (16, 1)    none
"""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from tilert.graph.core import Graph, Value
from tilert.ops.base import Layout, Op, TensorSpec
from tilert.ops.movers import Concat, Expand
from tilert.region import dense_strides


class Home(NamedTuple):
    """Where a tensor's cells lie, within the memory of the value that owns it."""

    owner: Value
    layout: Layout


class Aliases:
    """The Home of every stored value, and which of those values are left for kernels."""

    def __init__(
        self,
        outputs: Sequence[Value],
        values: Sequence[Value],
        chains: Mapping[Value, Sequence[Value]],
        nestable: Container[Value],
    ) -> None:
        """`values` are the stored ones, inputs first. `chains` has the inputs of each chain.

        The graph's inputs in `nestable` may have their homes inside a concatenation that it gives.
        """
        self.outputs, self._chains, self._nestable = outputs, chains, nestable
        self.homes: dict[Value, Home] = {value: _own(value) for value in self.outputs}
        self.work: list[Value] = []
        """The values that a kernel must compute, inputs first."""
        self.waits_for: dict[Value, Sequence[Value]] = {}
        """For a value that takes no work, those that make it complete."""
        self.order: list[Value] = []
        """All stored values and the copies that they need, inputs first."""

        copies = {value: self._house_inputs(value) for value in reversed(values)}
        for value in values:
            for copy in copies[value]:
                self._add(copy)
            self._add(value)

    def sources(self, value: Value) -> Sequence[Value]:
        """The stored tensors that computing `value` reads."""
        return self._chains.get(value, value.inputs)

    def _house_inputs(self, value: Value) -> list[Value]:
        """Gives the inputs their homes inside `value`, if it consists of them as a Concat does.

        An input that already has a home is copied there instead. Returns those copies.
        """
        op = value.op
        if op is None or value.constant is not None or not is_made_of_inputs(value):
            return []
        if value in self._chains or (value not in self.homes and _may_stay_a_view(value, op)):
            return []
        owner, layout = self.homes.get(value) or _own(value)
        specs = value.input_specs
        layouts = op.homes(layout, *specs)
        if layouts is None or not all(map(_has_dense_rows, specs, layouts)):
            return []
        self.homes[value] = Home(owner, layout)
        parts = []
        for source, home in zip(value.inputs, layouts, strict=True):
            nests = source in self._nestable and isinstance(op, Concat) and owner in self.outputs
            movable = (source.op or nests) and source.constant is None and source not in self.homes
            parts.append(source if movable else _copy(source, value))
            self.homes[parts[-1]] = Home(owner, home)
        self.waits_for[value] = parts
        return [part for part, x in zip(parts, value.inputs, strict=True) if part is not x]

    def _add(self, value: Value) -> None:
        self.order.append(value)
        if value in self.waits_for:
            return
        if not value.is_computed:
            self.homes.setdefault(value, _own(value))
        elif value not in self.homes and (view := self._view(value)):
            self.homes[value] = view
            self.waits_for[value] = value.inputs
        else:
            self.homes.setdefault(value, _own(value))
            if value.spec.size:
                self.work.append(value)

    def _view(self, value: Value) -> Home | None:
        if len(value.inputs) != 1 or value in self._chains:
            return None
        owner, layout = self.homes[value.inputs[0]]
        view = _as_view(value, layout)
        return view and Home(owner, view)


def own_outputs(graph: Graph) -> list[Value]:
    """A value to own each output. One that is an input, a constant or a repeat gets a copy."""
    outputs: dict[Value, None] = {}
    for value in graph.outputs.values():
        shared = not value.is_computed or value in outputs
        outputs[_copy(value, value) if shared else value] = None
    return list(outputs)


def _copy(source: Value, reason: Value) -> Value:
    """A value that copies `source`. Profiles charge it to the nodes of `reason`."""
    copy = Value(source.graph, source.spec, Expand(source.shape), (source,))
    copy.nodes = reason.nodes
    return copy


def _own(value: Value) -> Home:
    return Home(value, Layout(0, dense_strides(value.shape)))


def is_likely_view(value: Value) -> bool:
    """Whether a value would be a view of its input, if that input had memory of its own."""
    return len(value.inputs) == 1 and _as_view(value, _own(value.inputs[0]).layout) is not None


def likely_view(value: Value) -> Layout | None:
    """A value's layout as a view, if all likely views before it are views. None if it is copied."""
    views = []
    while value.constant is None and is_likely_view(value):
        views.append(value)
        value = value.inputs[0]
    layout = None
    for view in reversed(views):
        layout = _as_view(view, layout or _own(view.inputs[0]).layout)
    return layout


def _as_view(value: Value, source: Layout) -> Layout | None:
    return dense_view(value.op, value.spec, value.inputs[0].spec, source) if value.op else None


def dense_view(op: Op, out: TensorSpec, x: TensorSpec, layout: Layout) -> Layout | None:
    """The output of `op` as a view of its input at `layout`, if kernels could read it there."""
    view = op.view(x, layout)
    return view if view and _has_dense_rows(out, view) else None


def is_made_of_inputs(value: Value) -> bool:
    """Whether its operator only arranges its inputs' cells, each exactly once."""
    return value.op is not None and type(value.op).homes is not Op.homes


def is_likely_free(value: Value) -> bool:
    """Whether storing it would most likely take no work."""
    if len(value.inputs) != 1:
        return is_made_of_inputs(value) and not any(map(_needs_copy, value.inputs))
    return likely_view(value) is not None or (is_likely_view(value) and _houses_its_source(value))


def _needs_copy(part: Value) -> bool:
    """Whether a part of a concatenation is a slice, which has no kernel to compute it in place."""
    return is_likely_view(part) and not is_made_of_inputs(part)


def _houses_its_source(value: Value) -> bool:
    """Whether the tensor before a run of reshapes and transposes can be computed straight in."""
    layout = _own(value).layout
    while value.op and len(value.inputs) == 1 and is_made_of_inputs(value):
        if (homes := value.op.homes(layout, value.inputs[0].spec)) is None:
            return False
        (layout,), (value,) = homes, value.inputs
    return value.op is not None and _has_dense_rows(value.spec, layout)


def _may_stay_a_view(value: Value, op: Op) -> bool:
    """Whether a value of one input can still be a view if that input is one too.

    A reshape of a transposed view cannot. Its input is then better computed straight into it.
    """
    if len(value.inputs) != 1:
        return False
    (source,) = value.inputs
    if source.op is None or not is_likely_view(source):
        return True
    layout = source.op.view(source.inputs[0].spec, _own(source.inputs[0]).layout)
    return layout is None or op.view(source.spec, layout) is not None


def _has_dense_rows(spec: TensorSpec, layout: Layout) -> bool:
    return not spec.shape or spec.shape[-1] <= 1 or layout.strides[-1] == 1
