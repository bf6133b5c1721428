"""Finds a shape of subgraph that ends at a value. Passes say with it what they look for.

A pattern is a tree that mirrors the operators, with names for the values of interest:

    x = anything("x")
    square = node("multiply", x, x)              # a name that occurs twice is one value
    match(node("sqrt", square), value)           # {"x": ...}, or None
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from tilert.graph.core import Value
from tilert.ops.base import Op
from tilert.ops.elementwise import Elementwise
from tilert.ops.indexing import Scatter
from tilert.ops.movers import Mover

Bindings: TypeAlias = dict[str, Value]
"""The value that each name of a pattern stands for."""
Condition: TypeAlias = Callable[[Value], object]


class Pattern(NamedTuple):
    """Make one with `node`, `anything`, `constant` or `either`."""

    op: type[Op] | str | None = None
    inputs: tuple["Pattern", ...] = ()
    name: str = ""
    where: Condition | None = None
    alternatives: tuple["Pattern", ...] = ()


def node(
    op: type[Op] | str, *inputs: Pattern, name: str = "", where: Condition | None = None
) -> Pattern:
    """The output of an operator of this class, or of the elementwise function of this name.

    Without `inputs`, it may have any. `where` is a further test of the output.
    """
    return Pattern(op, inputs, name, where)


def anything(name: str = "", where: Condition | None = None) -> Pattern:
    return Pattern(name=name, where=where)


def constant(name: str = "", where: Condition = lambda _: True) -> Pattern:
    """A value that is known before any run."""
    return anything(name, lambda x: x.constant is not None and where(x))


def either(*alternatives: Pattern) -> Pattern:
    """The first of several that matches."""
    return Pattern(alternatives=alternatives)


def match(pattern: Pattern, value: Value, bound: Bindings | None = None) -> Bindings | None:
    """The names of `pattern` if `value` matches it, added to those already `bound`; else None."""
    bound = bound or {}
    op, inputs, name, where, alternatives = pattern
    if name in bound:
        return bound if bound[name] is value else None
    if alternatives:
        tries = (match(alternative, value, bound) for alternative in alternatives)
        return next((found for found in tries if found is not None), None)
    if op and not (function_of(value) == op if isinstance(op, str) else isinstance(value.op, op)):
        return None
    if (inputs and len(inputs) != len(value.inputs)) or (where and not where(value)):
        return None
    for part, source in zip(inputs, value.inputs, strict=False):
        if (bound := match(part, source, bound)) is None:
            return None
    return {**bound, name: value} if name else bound


def function_of(value: Value) -> str:
    """The name of the elementwise function that makes a value, before fusion. Else it is empty."""
    return value.op.program[0].function if isinstance(value.op, Elementwise) else ""


def only_moves(value: Value) -> bool:
    """Whether each of its cells is a copy of a cell of its inputs."""
    op = value.op
    return isinstance(op, Mover) or (isinstance(op, Scatter) and op.combiner == "replace")


def number_in(value: Value) -> float | None:
    """The one cell of a constant of that size, or None for any other value."""
    return float(value.constant.array().item()) if value.constant and value.spec.size == 1 else None
