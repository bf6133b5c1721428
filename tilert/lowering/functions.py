"""Mathematical functions on Values that are a few core operators each."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec

from tilert.dtypes import FLOAT64, kind, working_type
from tilert.graph.core import Value, elementwise
from tilert.lowering.compose import axis_of, cast, squeeze
from tilert.ops.base import common_type
from tilert.ops.rows import Accumulator, ArgExtreme, Cumulative

Rest = ParamSpec("Rest")


def widened(x: Value) -> Value:
    """In the type that its arithmetic is done in."""
    return cast(x, working_type(x.dtype))


def real(x: Value) -> Value:
    """As floats that are wide enough to compute with: float64, for integers."""
    common_type("fiub", x.spec)
    return widened(x) if kind(x.dtype) == "f" else cast(x, FLOAT64)


def rounds_once(
    function: Callable[Concatenate[Value, Rest], Value],
) -> Callable[Concatenate[Value, Rest], Value]:
    """Gives `function` its narrow floats as float32, and its result the first argument's type."""

    @wraps(function)
    def rounded(x: Value, /, *args: Any, **keywords: Any) -> Value:
        others: Any = [widened(item) if isinstance(item, Value) else item for item in args]
        return cast(function(widened(x), *others, **keywords), x.dtype)

    return rounded


def where(condition: Value, yes: Any, no: Any) -> Value:
    """At least one of `yes` and `no` is a Value."""
    return elementwise("where", condition, yes, no)


def not_equal(a: Value, b: Any) -> Value:
    return elementwise("not", elementwise("equal", a, b))


def divide(a: Value, b: Value) -> Value:
    """Integers truncate toward zero, as in C."""
    if kind(common_type("fiu", a.spec, b.spec)) == "f":
        return a / b
    return elementwise("floor_divide", a - elementwise("fmod", a, b), b)


@rounds_once
def power(base: Value, exponent: Value | float) -> Value:
    """Of the type of `base`. The exponent may have any type."""
    if not isinstance(exponent, Value):
        exponent = base.graph.constant(exponent)
    common_type("fiu", exponent.spec)
    if kind(common_type("fiu", base.spec)) != "f":
        if kind(exponent.dtype) == "f":
            return power(cast(base, FLOAT64), exponent)
    elif exponent.constant and exponent.spec.size == 1 and exponent.rank <= base.rank:
        shortcut = _POWERS.get(exponent.constant.array().item())
        if shortcut:
            return shortcut(base)
    return elementwise("power", base, cast(exponent, base.dtype))


_POWERS: dict[float, Callable[[Value], Value]] = {
    -1: lambda x: 1 / x,
    -0.5: lambda x: 1 / elementwise("sqrt", x),
    0.5: lambda x: elementwise("sqrt", x),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}
"""Exponents that need no logarithm."""


def locate(x: Value, axis: int, *, largest: bool, last: bool = False, keep: bool = False) -> Value:
    """NumPy's argmax or argmin, as int64. `last` picks the last of equal values."""
    found = x.graph.add(ArgExtreme(axis_of(axis, x.rank), largest, last), x)
    return found if keep else squeeze(found, [axis])


def accumulate(
    x: Value, reducer: Accumulator, axis: int, *, exclusive: bool = False, reverse: bool = False
) -> Value:
    """Running totals, such as NumPy's cumsum."""
    return x.graph.add(Cumulative(axis_of(axis, x.rank), reducer, exclusive, reverse), x)
