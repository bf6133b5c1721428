"""Turns a function that takes one step in time into a Recurrence over all steps."""

from collections.abc import Callable, Sequence

from tilert.graph.core import Value, ancestors
from tilert.kernels.cells import Cell, CellStep
from tilert.lowering import compose
from tilert.ops.base import require
from tilert.ops.elementwise import Elementwise
from tilert.ops.matmul import MatMul
from tilert.ops.movers import Slice
from tilert.ops.recurrence import Recurrence

Step = Callable[[list[Value], list[Value]], list[Value]]
"""Gives the parts of the next state, from those of this one and one row of each sequence.

All are (batch, row). It may apply elementwise functions, slice rows, and multiply them by weights.
"""


def scan(step: Step, initial: Sequence[Value], sequences: Sequence[Value]) -> list[Value]:
    """Each part of the state, after every step: (time, batch, row), as the sequences are.

    `step` is traced once, on stand-ins. All else that it reads is the same at every step, and
    becomes an input of the operator.
    """
    graph, widths = initial[0].graph, [part.shape[-1] for part in initial]
    first = compose.concat(initial, -1)
    state = Value(graph, first.spec)
    rows = [Value(graph, x.spec._replace(shape=x.shape[1:])) for x in sequences]
    following = step(compose.split(state, widths, -1), rows)
    fits = [x.spec for x in following] == [x.spec for x in initial]
    require(fits, "its weights do not give a state like the one that it starts from")

    varying = dict.fromkeys([state, *rows])
    steps = []
    for value in ancestors(following):
        if any(source in varying for source in value.inputs):
            varying[value] = None
            steps.append(value)
    products = [x for x in steps if isinstance(x.op, MatMul)]
    matrices = list(dict.fromkeys(x.inputs[1] for x in products))
    read = (y for x in steps for y in (x.inputs[:1] if x in products else x.inputs))
    fixed = list(dict.fromkeys(x for x in read if x not in varying))
    slots = {x: slot for slot, x in enumerate([state, *rows, *fixed, *matrices, *steps])}
    cell = Cell(
        tuple(_cell_step(x, tuple(slots[source] for source in x.inputs)) for x in steps),
        tuple(slots[x] for x in following),
        len(matrices),
    )
    inputs = [compose.with_rank(x, 3) for x in (first, *sequences, *fixed)]
    return compose.split(graph.add(Recurrence(cell), *inputs, *matrices), widths, -1)


def _cell_step(value: Value, slots: tuple[int, ...]) -> CellStep:
    op, width = value.op, value.shape[-1]
    if isinstance(op, Slice):
        return CellStep("slice", slots, value.dtype, width, op.ranges[-1].start)
    if isinstance(op, MatMul):
        return CellStep("product", slots, value.dtype, width)
    assert isinstance(op, Elementwise), f"a cell cannot hold {op}"
    return CellStep(op.program[0].function, slots, value.dtype, width)
