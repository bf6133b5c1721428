"""Mathematical functions on Values that are a few core operators each."""

from collections.abc import Callable, Iterable
from functools import partial, reduce, wraps
from operator import add
from typing import Any, Concatenate, ParamSpec

from tilert.dtypes import BOOL, FLOAT64, kind, working_type
from tilert.graph.core import Value, elementwise
from tilert.lowering.compose import axis_of, cast, squeeze
from tilert.ops.base import common_type, require
from tilert.ops.rows import Accumulator, ArgExtreme, Cumulative

Rest = ParamSpec("Rest")


def widened(x: Value) -> Value:
    """Casts `x` to the type that its arithmetic is done in: float32, for narrow floats."""
    return cast(x, working_type(x.dtype))


def real(x: Value) -> Value:
    """Casts `x` to floats that are wide enough to compute with: float64, for integers."""
    common_type("fiub", x.spec)
    return widened(x) if kind(x.dtype) == "f" else cast(x, FLOAT64)


def rounds_once(
    function: Callable[Concatenate[Value, Rest], Value],
) -> Callable[Concatenate[Value, Rest], Value]:
    """Makes `function` compute narrow floats in float32, and round only its result.

    The result has the type of the first argument.
    """

    @wraps(function)
    def rounded(x: Value, /, *args: Any, **keywords: Any) -> Value:
        others: Any = [widened(item) if isinstance(item, Value) else item for item in args]
        return cast(function(widened(x), *others, **keywords), x.dtype)

    return rounded


def from_table(**names: str) -> dict[str, Callable[..., Value]]:
    """Maps a file format's operators to the elementwise functions that have the given names."""
    return {operator: partial(elementwise, function) for operator, function in names.items()}


def plus(x: Value, term: Value | None) -> Value:
    """Adds a term that may be left out, such as a bias."""
    return x if term is None else x + term


def add_all(terms: Iterable[Value]) -> Value:
    """Adds one or more terms from left to right."""
    return reduce(add, terms)


def wide_sum(*terms: Value | None) -> Value:
    """Adds the terms that are given, narrow floats in float32."""
    return add_all(widened(x) for x in terms if x is not None)


def where(condition: Value, yes: Any, no: Any) -> Value:
    """Chooses cell by cell, as NumPy's does. At least one of `yes` and `no` is a Value."""
    return elementwise("where", condition, yes, no)


def read_condition(*values: Any) -> bool:
    """Reads the condition of a branch or a loop. This ends a segment unless it is a constant."""
    found = [isinstance(x, Value) and (x.spec.size, x.dtype) for x in values]
    require(found == [(1, BOOL)], "its condition must be a single bool")
    return bool(values[0].graph.read(*values)[0].item())


def not_equal(a: Value, b: Any) -> Value:
    return elementwise("not", elementwise("equal", a, b))


def divide(a: Value, b: Value) -> Value:
    """Divides two tensors of one type. A quotient of integers truncates toward zero, as in C."""
    if kind(common_type("fiu", a.spec, b.spec)) == "f":
        return a / b
    return elementwise("floor_divide", a - elementwise("fmod", a, b), b)


@rounds_once
def power(base: Value, exponent: Value | float) -> Value:
    """Raises `base` to an exponent of any type. The result has the type of `base`."""
    if not isinstance(exponent, Value):
        exponent = base.graph.constant(exponent)
    common_type("fiu", exponent.spec)
    if kind(common_type("fiu", base.spec)) != "f":
        if kind(exponent.dtype) == "f":
            return power(cast(base, FLOAT64), exponent)
    elif exponent.constant and exponent.spec.size == 1 and exponent.rank <= base.rank:
        shortcut = _POWER_SHORTCUTS.get(exponent.constant.array().item())
        if shortcut:
            return shortcut(base)
    return elementwise("power", base, cast(exponent, base.dtype))


_POWER_SHORTCUTS: dict[float, Callable[[Value], Value]] = {
    -1: lambda x: 1 / x,
    -0.5: lambda x: 1 / elementwise("sqrt", x),
    0.5: lambda x: elementwise("sqrt", x),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}
"""These constant exponents are computed by products and roots, faster than a general power."""


def locate(x: Value, axis: int, *, largest: bool, last: bool = False, keep: bool = False) -> Value:
    """Finds NumPy's argmax or argmin, as int64. `last` picks the last of equal values."""
    found = x.graph.add(ArgExtreme(axis_of(axis, x.rank), largest, last), x)
    return found if keep else squeeze(found, [axis])


def accumulate(
    x: Value, reducer: Accumulator, axis: int, *, exclusive: bool = False, reverse: bool = False
) -> Value:
    """Computes running totals along `axis`, such as NumPy's cumsum."""
    return x.graph.add(Cumulative(axis_of(axis, x.rank), reducer, exclusive, reverse), x)
