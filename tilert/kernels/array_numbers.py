"""Runs on NumPy arrays the formulas that are written for the Numbers of generated code.

Each operation is one that IEEE 754 defines to the last bit, and none calls a platform's maths
library. So a formula gives the same bits on every machine.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilert.dtypes import DType
from tilert.jit.values import Number, Operand
from tilert.region import Array

_UFUNCS: dict[str, np.ufunc] = {
    "sub": np.subtract,
    "mul": np.multiply,
    "fdiv": np.divide,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "ashr": np.right_shift,
    "lshr": np.right_shift,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "fabs": np.abs,
    "copysign": np.copysign,
    "sqrt": np.sqrt,
    "rint": np.rint,
    "floor": np.floor,
}
"""NumPy's function for each of LLVM's operations, comparisons and intrinsics."""


class ArrayNumber(Number):
    """A Number whose lanes are the cells of an array. An operation on one is computed at once."""

    def __init__(self, cells: Any) -> None:
        self.cells: Array = np.asarray(cells)
        self.dtype = self.cells.dtype

    def __add__(self, other: Operand) -> Number:
        return self._apply(np.add, other)

    __radd__ = __add__

    def __neg__(self) -> Number:
        return ArrayNumber(-self.cells)

    def choose(self, yes: Operand, no: Operand) -> Number:
        typed = yes if isinstance(yes, Number) else no
        assert isinstance(typed, Number)
        return ArrayNumber(
            np.where(self.cells, cells_of(typed.like(yes)), cells_of(typed.like(no)))
        )

    def fma(self, factor: Operand, addend: Operand) -> Number:
        """Rounds twice, so it equals a fused multiply-add only where the product is exact."""
        return self * factor + addend

    def intrinsic(self, name: str, *others: Number) -> Number:
        return self._apply(_UFUNCS[name], *others)

    def to(self, dtype: DType) -> Number:
        return ArrayNumber(self.cells.astype(dtype, copy=False))

    def bits_as(self, dtype: DType) -> Number:
        return ArrayNumber(self.cells.view(dtype))

    def like(self, other: Operand) -> Number:
        return other if isinstance(other, Number) else ArrayNumber(np.array(other, self.dtype))

    def _binary(self, other: Operand, for_floats: str, for_integers: str) -> Number:
        return self._apply(_UFUNCS[for_integers or for_floats], other)

    def _compare(self, relation: str, other: Operand) -> Number:
        return self._apply(_UFUNCS[relation], other)

    def _apply(self, function: Callable[..., Any], *others: Operand) -> Number:
        return ArrayNumber(function(self.cells, *[cells_of(self.like(x)) for x in others]))


def cells_of(number: Number) -> Array:
    """The array of a formula's result, if its arguments were ArrayNumbers."""
    assert isinstance(number, ArrayNumber)
    return number.cells
