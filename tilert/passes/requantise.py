"""Folds the scales between integers and their next rounding to 8 bits into one for each integer.

A quantised convolution with a bias and a ReLU then ends in one multiplication and one addition:

    round(relu(sums * s + bias) / t)   becomes   round(sums * (s / t) + bias / t), clipped from 0

The two can differ by a step where a value lies on a tie, to within float32's precision.
"""

from typing import Any, NamedTuple

import numpy as np

from tilert.dtypes import FLOAT32, FLOAT64, finite_range
from tilert.graph.core import Graph, Value, elementwise
from tilert.graph.patterns import anything, constant, either, function_of, match, node, number_in
from tilert.lowering import compose
from tilert.lowering.functions import add_all
from tilert.ops.integer import BYTES, IntegerProduct
from tilert.passes.rewrite import rebuilt, rewrite, users
from tilert.passes.stored_forms import MAX_STEPS, StoredForms
from tilert.region import Array

_ROUNDED = node("round", anything("x", lambda x: x.dtype == FLOAT32))
_ZERO, _LOW, _HIGH = (constant(name, lambda x: not x.rank) for name in ("zero", "low", "high"))
_QUANTISED = node(
    "cast",
    node("clip", either(_ROUNDED, node("add", _ROUNDED, _ZERO)), _LOW, _HIGH),
    where=lambda x: x.dtype in BYTES,
)


class _Affine(NamedTuple):
    """A sum of integer tensors times constants, plus a constant, clipped to two numbers."""

    terms: tuple[tuple[Value, Array], ...]
    offset: Any = 0.0
    low: float = -np.inf
    high: float = np.inf

    @property
    def is_clipped(self) -> bool:
        return (self.low, self.high) != (-np.inf, np.inf)

    def times(self, factor: Array) -> "_Affine | None":
        if self.is_clipped and (factor.size > 1 or factor.item() <= 0):
            return None
        bounds = (self.low * factor.item(), self.high * factor.item()) if self.is_clipped else ()
        terms = tuple((x, scale * factor) for x, scale in self.terms)
        return _Affine(terms, self.offset * factor, *bounds)

    def clipped(self, low: float, high: float) -> "_Affine":
        return self._replace(low=min(max(self.low, low), high), high=min(max(self.high, low), high))


def fold_requantising(graph: Graph) -> None:
    if not any(value.dtype in BYTES for value in graph.computed()):
        return
    readers, forms = users(graph), StoredForms()
    private: set[Value] = set()
    """The rewritten values that have one reader. Folding any other would compute it twice."""

    def affine(value: Value, steps: int) -> _Affine | None:
        function, inputs = function_of(value), value.inputs
        if value.constant:
            return None if (cells := _numbers(value)) is None else _Affine((), cells)
        if (form := forms.of(value)) and form.is_integer:
            zero, scale = _numbers(form.zero, 0), _numbers(form.scale, 1)
            if zero is None or scale is None or not form.is_uniform_along(()):
                return None
            return _Affine(((form.cells, scale),), -zero * scale)
        if not function or not steps or value not in private:
            return None
        if function == "cast" and isinstance(inputs[0].op, IntegerProduct):
            return _Affine(((inputs[0], np.ones(())),))
        if function not in ("add", "multiply", "divide", "relu", "maximum", "minimum", "clip"):
            return None
        parts = []
        for x in inputs:
            if (part := affine(x, steps - 1)) is None:
                return None
            parts.append(part)
        return _combined(function, parts)

    def rule(value: Value, inputs: list[Value]) -> Value:
        new = rebuilt(value, inputs)
        if (found := match(_QUANTISED, new)) and (form := affine(found["x"], MAX_STEPS)):
            numbers = {name: number_in(x) or 0 for name, x in found.items() if name != "x"}
            folded = _quantised(form, value, **numbers)
            new = new if folded is None else folded
        if len(readers[value]) == 1:
            private.add(new)
        return new

    rewrite(graph, rule)


def _numbers(value: Value | None, default: float = 0) -> Array | None:
    """The cells of a finite constant that varies along one axis at most."""
    if value is None:
        return np.array(default, FLOAT64)
    if value.constant is None or value.spec.size > max(value.shape, default=1):
        return None
    cells = value.constant.array().astype(FLOAT64)
    return cells if np.isfinite(cells).all() else None


def _combined(function: str, parts: list[_Affine]) -> _Affine | None:
    """The result of an elementwise function, if that is affine too."""
    if function in ("add", "multiply", "maximum", "minimum") and not parts[0].terms:
        parts.reverse()
    x, *others = parts
    if function == "add":
        if any(part.is_clipped for part in parts):
            return None
        return _Affine(x.terms + others[0].terms, x.offset + others[0].offset)
    if any(other.terms for other in others):
        return None
    numbers = [np.asarray(other.offset) for other in others]
    if function in ("multiply", "divide"):
        if not (factor := numbers[0]).all():
            return None
        return x.times(factor if function == "multiply" else 1 / factor)
    if any(number.size > 1 for number in numbers):
        return None
    bounds = [number.item() for number in numbers] or [0]
    low, high = {"minimum": [-np.inf, *bounds], "clip": bounds}.get(function, [*bounds, np.inf])
    return x.clipped(low, high)


def _quantised(form: _Affine, out: Value, low: float, high: float, zero: float = 0) -> Value | None:
    """The folded form of `out`. None if a constant overflows, or gave the result its shape."""
    constants = [form.offset, *(scale for _, scale in form.terms)]
    if not form.terms or any(np.any(np.abs(x) > np.finfo(FLOAT32).max) for x in constants):
        return None
    low, high = np.clip(np.round([form.low, form.high]) + zero, low, high)
    (cells, scale), *others = form.terms
    is_same = np.all(np.abs(scale - 1) < 1e-6) and np.all(np.abs(form.offset + zero) < 1e-3)
    if is_same and not others and cells.spec == out.spec:
        return cells if (low, high) == finite_range(out.dtype) else compose.clip(cells, low, high)
    total = add_all([compose.cast(x, FLOAT32) * _shortest(scale) for x, scale in form.terms])
    steps = elementwise("round", total + _shortest(form.offset) if np.any(form.offset) else total)
    result = compose.cast(compose.clip(steps + zero if zero else steps, low, high), out.dtype)
    return result if result.spec == out.spec else None


def _shortest(cells: Array) -> Array:
    """One number in place of an array that holds no other."""
    first = np.ravel(cells)[0]
    return np.asarray(first if np.all(cells == first) else cells)
