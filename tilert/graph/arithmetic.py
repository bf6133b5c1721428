"""Gives Python's operators to the classes that stand for a tensor in a graph."""

from typing import Any, Self


class Arithmetic:
    """A mixin that turns `a + b` into `_operate("add", a, b)`, and so on."""

    __slots__ = ()
    __array_ufunc__ = None  # NumPy then leaves `array + value` to `__radd__`

    def _operate(self, function: str, *operands: Any) -> Self:
        raise NotImplementedError

    def __add__(self, other: Any) -> Self:
        return self._operate("add", self, other)

    def __radd__(self, other: Any) -> Self:
        return self._operate("add", other, self)

    def __sub__(self, other: Any) -> Self:
        return self._operate("subtract", self, other)

    def __rsub__(self, other: Any) -> Self:
        return self._operate("subtract", other, self)

    def __mul__(self, other: Any) -> Self:
        return self._operate("multiply", self, other)

    def __rmul__(self, other: Any) -> Self:
        return self._operate("multiply", other, self)

    def __truediv__(self, other: Any) -> Self:
        return self._operate("divide", self, other)

    def __rtruediv__(self, other: Any) -> Self:
        return self._operate("divide", other, self)

    def __neg__(self) -> Self:
        return self._operate("negative", self)

    def __lt__(self, other: Any) -> Self:
        return self._operate("less", self, other)

    def __gt__(self, other: Any) -> Self:
        return self._operate("less", other, self)

    def __le__(self, other: Any) -> Self:
        return self._operate("less_equal", self, other)

    def __ge__(self, other: Any) -> Self:
        return self._operate("less_equal", other, self)

    def __bool__(self) -> bool:
        raise TypeError("a tensor in a graph has no truth value: it is computed only in a run")
