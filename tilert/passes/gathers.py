"""Gathers the rows of a narrow table as they are stored, and widens only those.

Cells of 4 bits are held two to a byte: the first half of a row in the low bits, and the second half
in the high bits. Cells of 2 bits are held in quarters likewise.
"""

from tilert.dtypes import FLOAT32, UINT8, kind
from tilert.graph.core import Graph, Value, elementwise
from tilert.lowering import compose
from tilert.lowering.compose import cast
from tilert.lowering.functions import add_all
from tilert.ops.indexing import Gather
from tilert.passes.rewrite import rewrite
from tilert.passes.stored_forms import StoredForm, StoredForms


def gather_stored_cells(graph: Graph) -> None:
    forms = StoredForms()

    def rule(value: Value, inputs: list[Value]) -> Value | None:
        op = value.op
        if not (isinstance(op, Gather) and len(op.axes) == 1 and value.dtype == FLOAT32):
            return None
        (table, indices), (axis,) = inputs, op.axes
        by_rows = axis < table.rank - 1 and indices.shape[-1] == 1
        form = forms.of(table) if table.constant and by_rows and table.spec.size else None
        if not (form and _has_blocks_only_in_rows(form)):
            return None

        def gathered(x: Value) -> Value:
            return graph.add(op, x, indices) if x.rank and x.shape[axis] > 1 else x

        def in_blocks(x: Value) -> Value:
            if not x.rank or blocks == 1:
                return x
            count = min(blocks, x.shape[-1])
            return compose.reshape(x, (*x.shape[:-1], count, x.shape[-1] // count))

        blocks = max((x.shape[-1] for x in form.parameters if x.rank), default=1)
        blocks = blocks if blocks < table.shape[-1] else 1
        real = cast(in_blocks(_rows(form, op, indices)), FLOAT32)
        if form.zero is not None:
            real -= cast(in_blocks(gathered(form.zero)), FLOAT32)
        if form.scale is not None:
            real *= in_blocks(gathered(form.scale))
        return compose.reshape(real, value.shape)

    rewrite(graph, rule, only_with=Gather)


def _has_blocks_only_in_rows(form: StoredForm) -> bool:
    shapes, full = [x.shape for x in form.parameters if x.rank], form.cells.shape
    fits = all(
        n in (1, size) for shape in shapes for n, size in zip(shape[:-1], full, strict=False)
    )
    return fits and len({shape[-1] for shape in shapes} - {1}) < 2


def _rows(form: StoredForm, op: Gather, indices: Value) -> Value:
    """The gathered cells, in the type that they have in `form`."""
    cells, graph = form.cells, indices.graph
    fields = form.fields(cells.shape[-1])
    if fields == 1:
        return graph.add(op, cells, indices)
    bits, offset = 8 // fields, 1 << form.bits - 1 if kind(cells.dtype) == "i" else 0
    parts = compose.split_evenly(cast(cells + offset if offset else cells, UINT8), fields, -1)
    packed = add_all(x * (1 << bits * n) for n, x in enumerate(parts))
    rows = graph.add(op, packed, indices)
    shifts = graph.constant([[shift] for shift in range(0, 8, bits)], UINT8)
    shifted = elementwise("shift_right", compose.unsqueeze(rows, [-2]), shifts)
    found = cast(elementwise("and", shifted, (1 << bits) - 1), cells.dtype)
    return compose.reshape(found - offset if offset else found, (*rows.shape[:-1], cells.shape[-1]))
