"""Fuses each run of elementwise operators into one, or into the operator before it.

relu(conv(x) + bias) becomes one operator: a convolution whose epilogue adds and clips. If another
convolution reads the sum too, the epilogue ends with the sum, and the relu stays on its own.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from tilert.graph.core import Graph, Value, nodes_of
from tilert.kernels.instructions import Instruction, Program
from tilert.ops.elementwise import Elementwise
from tilert.ops.fused import Fused
from tilert.passes.rewrite import rebuilt, users
from tilert.sizes import formula_key

MAX_STEPS = 48
"""The most elementwise functions in one kernel. It bounds the time to compile, and is enough for
any activation together with the quantisation steps around it."""


@dataclass
class _Group:
    """Elementwise values of one shape that become one operator."""

    native: bool
    members: list[Value] = field(default_factory=list)
    """The last to be computed comes first. It is the only one that is read from outside."""
    head: Value | None = None
    """A convolution or the like before them, whose kernel applies them as its epilogue."""

    def admits(self, value: Value) -> bool:
        """Whether one more elementwise value may join the members."""
        return len(self.members) < MAX_STEPS and (self.head is None or not _is_join(value))


def fuse(graph: Graph, *, native: bool) -> None:
    values = graph.computed()
    groups = _group(graph, values, native)
    new: dict[Value, Value] = {}
    for value in values:
        group = groups.get(value)
        if group is None or (group.members == [value] and group.head is None):
            graph.current = value.nodes
            new[value] = rebuilt(value, [new.get(x, x) for x in value.inputs])
        elif value is group.members[0]:
            new[value] = _merge(group, new)
            assert new[value].spec == value.spec
    graph.current = ()
    graph.outputs = {name: new.get(value, value) for name, value in graph.outputs.items()}


def _group(graph: Graph, values: list[Value], native: bool) -> dict[Value, _Group]:
    """From the outputs backward, a value joins the group that all its readers are in.

    Native and NumPy work do not mix, or the whole group would have to run in NumPy.
    """
    readers = users(graph)
    groups: dict[Value, _Group] = {}
    has_kernel: dict[Hashable, bool] = {}
    for value in reversed(values):
        op = value.op
        if op is None or not (isinstance(op, Elementwise) or op.takes_epilogue):
            continue
        key: Hashable = op, value.spec, *value.input_specs
        if (key := formula_key(key) if graph.has_symbols else key) not in has_kernel:
            has_kernel[key] = native and op.native(value.spec, *value.input_specs) is not None
        is_native = has_kernel[key]
        first, *others = (
            None if reader is None or not isinstance(reader.op, Elementwise) else groups[reader]
            for reader in readers[value]
        )
        fits = (
            first is not None
            and all(other is first for other in others)
            and (first.native, first.members[0].shape) == (is_native, value.shape)
        )
        if isinstance(op, Elementwise):
            groups[value] = first if first and fits and first.admits(value) else _Group(is_native)
            groups[value].members.append(value)
        elif first and fits and first.head is None and not (is_native and value.shape[-1] == 1):
            # An epilogue on one channel would use one lane; a loop of its own uses them all.
            groups[value], first.head = first, value
    return groups


def _is_join(value: Value) -> bool:
    """Whether it makes one tensor of several as large.

    In the epilogue of a later operator, it would keep them all until then. A running sum over the
    blocks of a network would keep every block's term.
    """
    return len({x for x in value.inputs if x.is_computed and x.shape == value.shape}) > 1


def program_of(inputs: Sequence[Value], steps: Sequence[Value]) -> Program:
    """The instructions that compute `steps`, which are single elementwise functions, in order."""
    slots = {value: slot for slot, value in enumerate([*inputs, *steps])}
    program = []
    for value in steps:
        assert isinstance(value.op, Elementwise)
        (step,) = value.op.program
        program.append(
            Instruction(step.function, tuple(slots[x] for x in value.inputs), step.dtype)
        )
    return tuple(program)


def _merge(group: _Group, new: dict[Value, Value]) -> Value:
    """The one value that computes a group. `new` has the rewritten form of each earlier value."""
    members, head = group.members[::-1], [] if group.head is None else [group.head]
    inside = {*members, *head}
    operands = list(dict.fromkeys(x for m in members for x in m.inputs if x not in inside))
    graph, program = members[0].graph, Elementwise(program_of([*head, *operands], members))
    graph.current = nodes_of([*head, *members])
    if group.head is None or group.head.op is None:
        return graph.add(program, *(new.get(x, x) for x in operands))
    op = Fused(group.head.op, len(group.head.inputs), program)
    return graph.add(op, *(new.get(x, x) for x in (*group.head.inputs, *operands)))
