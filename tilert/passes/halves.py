"""Makes a graph of halves, which are float16 and bfloat16, compute in float32.

A half is rounded only where the model asks for it with a "convert", where it is returned, and for
an operator that depends on its type. A "cast" to a half merely restores a node's declared type, and
is dropped. With a float16 table and a float16 output:

    rows = gather(table, i); y = cast(softmax(cast(rows, float32)), float16) * rows
    ->  wide = cast(gather(table, i), float32); y = cast(softmax(wide) * wide, float16)

Each half gets two forms, one in its declared type and one in float32, and each reader takes the one
that it needs. A form that nothing reads is not part of the graph.

Every cast that is left really rounds, so the pass must run only once on a graph.
"""

import numpy as np

from tilert.dtypes import FLOAT32, is_half, kind
from tilert.graph.core import Graph, Value, elementwise
from tilert.graph.patterns import function_of, only_moves
from tilert.lowering.compose import cast
from tilert.ops.indexing import Gather, Scatter
from tilert.ops.movers import Concat, Slice
from tilert.passes.rewrite import rebuilt

WIDENED_AFTER = (Gather, Slice, Concat, Scatter)
"""The movers that rounded cells pass through in 16 bits: they read a table or add to a cache.

Cells are widened before any other mover. That leaves a transpose, an expansion or a padding next to
the operator that reads it, where later passes look for it.
"""


def widen_halves(graph: Graph) -> None:
    values = graph.computed()
    if not any(map(_touches_half, values)):
        return
    forms, outputs = _Forms(), set(graph.outputs.values())
    for value in values:
        graph.current = value.nodes
        forms.add(value, is_output=value in outputs)
    graph.current = ()
    graph.outputs = {name: forms.declared(value) for name, value in graph.outputs.items()}


class _Forms:
    """What becomes of the values of the graph as it was."""

    def __init__(self) -> None:
        self._declared: dict[Value, Value] = {}
        self._wide: dict[Value, Value] = {}
        self._unrounded: set[Value] = set()
        """The halves whose float32 form may hold more digits than their declared one."""

    def declared(self, x: Value) -> Value:
        return self._declared.get(x, x)

    def wide(self, x: Value) -> Value:
        """A half as float32, and any other value in its declared type."""
        if not is_half(x.dtype):
            return self.declared(x)
        if x not in self._wide:
            self._wide[x] = cast(self.declared(x), FLOAT32)
        return self._wide[x]

    def add(self, value: Value, *, is_output: bool) -> None:
        """Makes the forms of a value, once those of its inputs are made."""
        moves, is_rounded = only_moves(value), self._unrounded.isdisjoint(value.inputs)
        if not _touches_half(value) or _names_half(value):
            self._keep(value)
        elif function_of(value) in ("cast", "convert"):
            self._add_cast(value, self.wide(*value.inputs))
        elif moves and (is_rounded or is_output):
            # Of a cache that a decoder adds to and returns, only the new cells are converted.
            self._keep(value)
            if is_rounded and not isinstance(value.op, WIDENED_AFTER):
                self._wide[value] = self._in_float32(value)
        else:
            self._add_result(value, self._in_float32(value))

    def _keep(self, value: Value) -> None:
        self._declared[value] = rebuilt(value, list(map(self.declared, value.inputs)))

    def _add_cast(self, value: Value, x: Value) -> None:
        """`x` is the wide form of its input. A byte fits in any half, and so needs no rounding."""
        is_byte = x.dtype.itemsize == 1 and kind(x.dtype) != "f"
        was_widened = x.dtype == FLOAT32 and function_of(x) == "cast"
        if is_half(value.dtype) and was_widened and x.inputs[0].dtype == value.dtype:
            self._declared[value], self._wide[value] = x.inputs[0], x
        elif is_half(value.dtype) and (function_of(value) == "cast" or is_byte):
            self._add_result(value, cast(x, FLOAT32))
        else:
            self._declared[value] = cast(x, value.dtype)

    def _add_result(self, value: Value, result: Value) -> None:
        """`result` computes the value, in float32 if that is a half."""
        self._declared[value] = cast(result, value.dtype)
        if is_half(value.dtype):
            self._wide[value] = result
            self._unrounded.add(value)

    def _in_float32(self, value: Value) -> Value:
        """The operator of `value`, applied to the wide forms of its inputs."""
        inputs = tuple(map(self.wide, value.inputs))
        if function := function_of(value):
            return elementwise(function, *inputs)
        spec = value.spec._replace(dtype=FLOAT32) if is_half(value.dtype) else value.spec
        return Value(value.graph, spec, value.op, inputs)


def _touches_half(value: Value) -> bool:
    return any(is_half(x.dtype) for x in (value, *value.inputs))


def _names_half(value: Value) -> bool:
    """Whether its operator depends on such a type, as a bit cast or a custom operator does."""

    def is_in(field: object) -> bool:
        if isinstance(field, tuple):
            return any(map(is_in, field))
        return isinstance(field, np.dtype) and is_half(field)

    return not function_of(value) and is_in(tuple(vars(value.op).values()))
