"""Finds the narrow tensor that a float32 or int32 one was widened from.

Importers write dequantising out as a cast, a subtraction and a multiplication, and then reshape and
transpose the result as they need it. This module reads such steps backward, in the graph or in a
constant's recipe, and moves the narrow cells in the same way:

    transpose((cast(q) - 128) * scale)   is   StoredForm(transpose(q), 128, transpose(scale))
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from tilert.dtypes import FLOAT32, INT32, DType, bit_width, is_half, kind, working_type
from tilert.graph.constant import Derived, Literal
from tilert.graph.core import Value, constant_like
from tilert.graph.patterns import function_of, number_in
from tilert.lowering import compose
from tilert.ops.movers import Reshape, Slice, Transpose
from tilert.ops.resampling import Pad
from tilert.ops.windowed import Pool
from tilert.region import Shape

MAX_STEPS = 16
"""How far back a search goes. Importers put fewer operators between a cast and its reader."""


class StoredForm(NamedTuple):
    """The tensor (cells - zero) * scale. `cells` are integers of up to 8 bits, or 16-bit floats.

    `zero` and `scale` are scalars, or have the rank of `cells`. On each axis their size divides
    that of `cells`, and each of their elements stands for a block of neighbouring cells.
    """

    cells: Value
    bits: int
    """The bits of each cell that can be other than 0, or than copies of its sign."""
    zero: Value | None = None
    """The zero points, in the type of `cells`."""
    scale: Value | None = None

    @property
    def is_integer(self) -> bool:
        return kind(self.cells.dtype) != "f"

    @property
    def parameters(self) -> list[Value]:
        return [x for x in (self.zero, self.scale) if x is not None]

    def is_uniform_along(self, axes: Sequence[int]) -> bool:
        """Whether the parameters broadcast against the cells, and are the same all along `axes`."""
        return all(
            size == 1 or (axis not in axes and size == self.cells.shape[axis])
            for parameter in self.parameters
            for axis, size in enumerate(parameter.shape)
        )

    def fields(self, run: int) -> int:
        """How many cells can share a byte, if a run of this many must fill whole bytes."""
        return next((n for n in (4, 2) if self.bits * n <= 8 and run % n == 0), 1)

    def moved(self, cells: Value, move: Callable[[Value], Value]) -> "StoredForm":
        """The form with other cells, and with `move` applied to each parameter."""
        zero, scale = (None if x is None else move(x) for x in (self.zero, self.scale))
        return StoredForm(cells, self.bits, zero, scale)

    def zero_point(self) -> Value:
        return constant_like(self.cells, 0) if self.zero is None else self.zero


class StoredForms:
    """Remembers its answers, so that the readers of one tensor share its moved cells."""

    def __init__(self) -> None:
        self._found: dict[Value, StoredForm] = {}
        self._tried: set[tuple[Value, int]] = set()

    def of(self, value: Value, steps: int = MAX_STEPS) -> StoredForm | None:
        is_new = value not in self._found and (value, steps) not in self._tried
        if is_new and steps and (value.dtype in (FLOAT32, INT32) or is_half(value.dtype)):
            self._tried.add((value, steps))
            if form := self._find(unfolded(value), steps - 1):
                self._found[value] = form
        return self._found.get(value)

    def _find(self, value: Value, steps: int) -> StoredForm | None:
        function, inputs = function_of(value), value.inputs

        def unscaled(x: Value) -> StoredForm | None:
            form = self.of(x, steps)
            suits = form and form.is_integer and form.scale is None and x.shape == value.shape
            return form if suits else None

        if function in ("cast", "convert"):
            # A constant may pass through a half, which a "cast" need not round to.
            is_through = value.constant and function == "cast" and kind(inputs[0].dtype) == "f"
            return (self.of(inputs[0], steps) if is_through else None) or _narrow(inputs[0])
        if function == "subtract" and (form := unscaled(inputs[0])) and form.zero is None:
            zero = _narrowed(inputs[1], form)
            return None if zero is None else form._replace(zero=_aligned(zero, value))
        if function == "multiply" and value.dtype == FLOAT32:
            for x, scale in (inputs, inputs[::-1]):
                if form := unscaled(x):
                    return form._replace(scale=_aligned(scale, value))
        if isinstance(value.op, Reshape | Transpose | Slice | Pad | Pool):
            form = self.of(inputs[0], steps)
            return _moved(value, form) if form and value.spec.size else None
        return None


def unfolded(value: Value) -> Value:
    """A constant with the last step of its recipe as its operator. Any other value stays."""
    recipe, graph = value.constant, value.graph
    if value.op or not isinstance(recipe, Derived):
        return value
    return Value(graph, value.spec, recipe.op, tuple(map(graph.constant, recipe.inputs)), recipe)


def is_narrow_integer(dtype: DType) -> bool:
    return dtype.itemsize == 1 and kind(dtype) in "iu"


def _narrow(cells: Value) -> StoredForm | None:
    """Integers of less than a byte get a whole one, which NumPy and the kernels can work on."""
    dtype = cells.dtype
    if is_half(dtype):
        return StoredForm(cells, 16)
    if not is_narrow_integer(dtype):
        return None
    source = unfolded(cells)
    while isinstance(source.op, Reshape | Transpose | Slice):
        source = unfolded(source.inputs[0])
    mask = number_in(source.inputs[1]) if function_of(source) == "and" else None
    bits = int(mask).bit_length() if mask and kind(dtype) == "u" else bit_width(dtype)
    return StoredForm(compose.cast(cells, working_type(dtype)), bits)


def _narrowed(zero: Value, form: StoredForm) -> Value | None:
    """A zero point in the type of its cells, if it is a number that they could have."""
    dtype, span = form.cells.dtype, 1 << form.bits
    if isinstance(zero.constant, Literal):
        numbers, lowest = zero.constant.array(), -span // 2 if kind(dtype) == "i" else 0
        fits = np.array_equal(numbers, numbers.round().clip(lowest, lowest + span - 1))
        return zero.graph.constant(numbers.astype(dtype)) if fits else None
    found = _narrow(zero.inputs[0]) if function_of(zero := unfolded(zero)) == "cast" else None
    return found.cells if found and found.cells.dtype == dtype and found.bits <= form.bits else None


def _aligned(parameter: Value, x: Value) -> Value:
    if parameter.spec.size == 1:
        return compose.reshape(parameter, ())
    return compose.with_rank(parameter, x.rank)


def _moved(value: Value, form: StoredForm) -> StoredForm | None:
    """Applies the operator of `value` to the cells and their parameters, where that is the same."""
    op, cells, graph = value.op, form.cells, value.graph
    assert op
    varies = any(x.rank for x in form.parameters)
    match op:
        case Transpose():
            return form.moved(graph.add(op, cells), lambda x: graph.add(op, x) if x.rank else x)
        case Reshape():
            shapes = {x: _reshaped(x.shape, cells.shape, op) for x in form.parameters}
            found = {x: compose.reshape(x, s) for x, s in shapes.items() if s is not None}
            if len(found) == len(shapes):
                return form.moved(compose.reshape(cells, op.shape), found.__getitem__)
        case Slice() if not varies:
            return form._replace(cells=graph.add(op, cells))
        case Pad() if not varies and number_in(value.inputs[1]) == 0:
            return form._replace(cells=graph.add(op, cells, form.zero_point()))
        case Pool("max", window) if not varies and form.is_integer:
            # The largest real number is that of the largest cell, if each window holds a cell.
            rises = form.scale is None or (number_in(form.scale) or 0) > 0
            if rises and all(s.dilation == 1 and max(s.before, s.after) < s.size for s in window):
                return form._replace(cells=graph.add(op, cells))
    return None


def _reshaped(counts: Shape, source: Shape, op: Reshape) -> Shape | None:
    """The shape of a parameter after its cells are reshaped, or None if blocks are torn apart.

    With cells from (3, 8, 5) to (24, 5), scales go from (3, 1, 5) to (3, 5).
    """
    if not counts:
        return ()
    result = [1] * len(op.shape)
    for sources, targets in op.runs(source):
        varying = [n for n, axis in enumerate(sources) if counts[axis] > 1]
        if any(counts[axis] != source[axis] for axis in sources[: max(varying, default=0)]):
            return None
        left = prod(counts[axis] for axis in sources)
        for axis in targets:
            result[axis] = min(left, op.shape[axis])
            if max(left, op.shape[axis]) % result[axis]:
                return None
            left //= result[axis]
    return tuple(result)
