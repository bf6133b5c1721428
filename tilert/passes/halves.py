"""Makes a graph of halves, which are float16 and bfloat16, compute in float32.

A half is rounded only where the model asks for it with a "convert", where it is returned, and for
an operator that depends on its type. A "cast" to a half merely restores a node's declared type, and
is dropped. With a float16 table and a float16 output:

    rows = gather(table, i); y = cast(softmax(cast(rows, float32)), float16) * rows
    ->  wide = cast(gather(table, i), float32); y = cast(softmax(wide) * wide, float16)

Every cast that is left really rounds, so the pass must run only once on a graph.
"""

from functools import cache

import numpy as np

from tilert.dtypes import FLOAT32, FLOAT64, DType, is_half, kind
from tilert.graph.core import Graph, Value, elementwise
from tilert.graph.patterns import function_of
from tilert.lowering import compose
from tilert.ops.indexing import Scatter
from tilert.ops.movers import Mover
from tilert.passes.rewrite import rebuilt


def widen_halves(graph: Graph) -> None:
    values = graph.computed()
    if not any(map(_touches_half, values)):
        return
    outputs, operands, cast = set(graph.outputs.values()), _operands(values), cache(_cast)
    new: dict[Value, Value] = {}
    """The new form of each value. That of a half is float32, unless its cells are rounded."""

    def widened(x: Value) -> Value:
        return cast(x, FLOAT32) if is_half(x.dtype) else x

    def converted(value: Value, x: Value) -> Value:
        """What becomes of a "cast" or a "convert" of `x`. Only float64 does not go by float32."""
        if not is_half(value.dtype):
            return cast(widened(x), value.dtype)
        is_exact = x.dtype.itemsize == 1 and kind(x.dtype) != "f"
        if function_of(value) == "cast" or is_exact:
            return cast(x, FLOAT32)
        rounded = cast(x if x.dtype == FLOAT64 else cast(x, FLOAT32), value.dtype)
        # Side by side, the two casts fuse into one kernel.
        return widened(rounded) if value in operands else rounded

    for value in values:
        graph.current = value.nodes
        inputs, function = [new.get(x, x) for x in value.inputs], function_of(value)
        if not _touches_half(value):
            new[value] = rebuilt(value, inputs)
        elif function in ("cast", "convert"):
            new[value] = converted(value, *inputs)
        elif function:
            new[value] = elementwise(function, *map(widened, inputs))
        elif _depends_on_half(value) or _moves_halves(value, inputs, is_output=value in outputs):
            declared = (x.dtype for x in value.inputs)
            new[value] = rebuilt(value, list(map(cast, inputs, declared)))
        else:
            spec = value.spec._replace(dtype=FLOAT32) if is_half(value.dtype) else value.spec
            new[value] = Value(graph, spec, value.op, tuple(map(widened, inputs)))
    for name, value in graph.outputs.items():
        graph.current = value.nodes
        graph.outputs[name] = cast(new.get(value, value), value.dtype)
    graph.current = ()


def _cast(x: Value, dtype: DType) -> Value:
    """Casts `x`. A half that has only been widened is taken as it was."""
    if is_half(dtype) and function_of(x) == "cast" and x.inputs[0].dtype == dtype:
        return x.inputs[0]
    return compose.cast(x, dtype)


def _touches_half(value: Value) -> bool:
    return any(is_half(x.dtype) for x in (value, *value.inputs))


def _depends_on_half(value: Value) -> bool:
    """Whether its operator has such a type in its fields, as a bit cast or a custom one does."""

    def names_half(field: object) -> bool:
        if isinstance(field, tuple):
            return any(map(names_half, field))
        return isinstance(field, np.dtype) and is_half(field)

    return names_half(tuple(vars(value.op).values()))


def _only_moves(value: Value) -> bool:
    op = value.op
    return isinstance(op, Mover) or (isinstance(op, Scatter) and op.combiner == "replace")


def _moves_halves(value: Value, inputs: list[Value], *, is_output: bool) -> bool:
    """Whether it only moves cells, and does so in 16 bits. `inputs` are the new ones.

    It does if all its cells are rounded already. So does an output that adds computed cells to
    rounded ones, as a decoder's cache does, which would otherwise be widened and rounded whole.
    """
    data = [x for x, old in zip(inputs, value.inputs, strict=True) if is_half(old.dtype)]
    rounded = [x for x in data if is_half(x.dtype)]
    is_cache = is_output and any(x.constant is None for x in rounded)
    return _only_moves(value) and (is_cache or len(rounded) == len(data))


def _operands(values: list[Value]) -> set[Value]:
    """The values whose cells are computed with, at once or after they have been moved."""
    found: set[Value] = set()
    for value in reversed(values):
        if value in found or not _only_moves(value):
            found.update(value.inputs)
    return found
