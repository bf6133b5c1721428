"""The number that stands for a free size, and functions that take one without pinning it."""

import math
import operator
from collections.abc import Callable, Iterable
from functools import reduce
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tilert.sizes.formulas import Formula

if TYPE_CHECKING:
    from tilert.sizes.tracker import SizeTracker

Binary = Callable[[Any, Any], Any]


def _pinning(function: Binary) -> tuple[Binary, Binary]:
    """An operator and its reflection, for which there is no formula."""
    return lambda a, b: function(int(a), b), lambda a, b: function(b, int(a))


def _arithmetic(function: Binary) -> tuple[Binary, Binary]:
    """An operator and its reflection. They give a formula if both operands are whole numbers."""

    def forward(size: "Size", other: Any) -> Any:
        if type(other) in (int, Size) or isinstance(other, Integral):
            return size.tracker.combine(function, size, as_size(other))
        if isinstance(other, Real | np.ndarray):
            return function(int(size), other)
        return NotImplemented

    def reflected(size: "Size", other: Any) -> Any:
        if type(other) is int or isinstance(other, Integral):
            return size.tracker.combine(function, as_size(other), size)
        if isinstance(other, Real | np.ndarray):
            return function(other, int(size))
        return NotImplemented

    return forward, reflected


def _comparison(relation: Binary) -> Binary:
    def compare(size: "Size", other: Any) -> Any:
        if type(other) in (int, Size) or isinstance(other, Integral):
            return size.tracker.compare(relation, size, as_size(other))
        if isinstance(other, np.ndarray):
            return relation(int(size), other)
        if not isinstance(other, Real):
            return NotImplemented
        if not math.isfinite(other):
            return relation(0, other)
        below: Any = math.floor(other)
        if below == other:
            return compare(size, below)
        return relation(below if size <= below else below + 1, other)

    return compare


@Integral.register
class Size:
    """A whole number that depends on the free sizes. It is no int, so that it cannot escape unseen.

    Annotations call it an int all the same, since it stands in shapes wherever one does.
    """

    __slots__ = ("formula", "tracker", "value")
    __array_priority__ = 1  # NumPy then leaves `np.int64(2) * size` to `__rmul__`.

    def __init__(self, tracker: "SizeTracker", formula: Formula, value: int) -> None:
        self.tracker, self.formula, self.value = tracker, formula, value

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)

    __truediv__, __rtruediv__ = _pinning(operator.truediv)
    __pow__, __rpow__ = _pinning(operator.pow)
    __lshift__, __rlshift__ = _pinning(operator.lshift)
    __rshift__, __rrshift__ = _pinning(operator.rshift)
    __and__, __rand__ = _pinning(operator.and_)
    __or__, __ror__ = _pinning(operator.or_)
    __xor__, __rxor__ = _pinning(operator.xor)

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __pos__(self) -> "Size":
        return self

    __floor__ = __ceil__ = __trunc__ = __round__ = __pos__

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        """Pins the size to its value. `int`, `float`, `range` and NumPy all come through here."""
        self.tracker.compare(operator.eq, self, self.value)
        return self.value

    def __hash__(self) -> int:
        """Pins too, since a set that lacks the size has learned that it equals no member."""
        return hash(int(self))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(int(self), dtype)

    def __getattr__(self, name: str) -> Any:
        """The public attributes of an int, such as `numerator` and `bit_length`."""
        if name.startswith("_") or not hasattr(int, name):
            raise AttributeError(name)
        return getattr(int(self), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    def __repr__(self) -> str:
        """The value, with no guard, since messages are formatted whether they are raised or not."""
        return repr(self.value)

    def __format__(self, form: str) -> str:
        return format(self.value, form)


def as_size(number: Any) -> int:
    """Does what `int` does, but leaves a Size as it is."""
    return cast(int, number) if type(number) is Size else int(number)


def is_free(size: Any) -> bool:
    """Whether a size may differ from one run to the next."""
    return type(size) is Size and type(size.tracker.adopt(size)) is Size


def current(size: Any) -> int:
    """The value at the shape being traced, with no guard. It suits a choice that is never wrong."""
    return cast(int, size.value if type(size) is Size else size)


def nominal(size: Any) -> int:
    """A fixed size itself, or what a free one is for a typical input, whatever the real one.

    Kernels and the packing of weights are tuned to it, so that they serve all shapes.
    """
    return size.tracker.nominal(size) if type(size) is Size else cast(int, size)


def applied(function: Callable[..., int], *sizes: Any) -> int:
    """The result of a hashable, pure function of whole numbers, as a formula if any is free."""
    tracker = next((size.tracker for size in sizes if type(size) is Size), None)
    return tracker.apply(function, sizes) if tracker else function(*sizes)


def minimum(a: int, b: int) -> int:
    """As `min`, but the choice is part of the formula, and so needs no guard."""
    return applied(min, a, b) if is_free(a - b) else min(a, b)


def maximum(a: int, b: int) -> int:
    """As `max`, but the choice is part of the formula, and so needs no guard."""
    return applied(max, a, b) if is_free(a - b) else max(a, b)


def largest(sizes: Iterable[Any]) -> int:
    """The `maximum` of sizes that are not negative, or 0 if there are none."""
    distinct = {size.formula if type(size) is Size else size: size for size in sizes}
    return reduce(maximum, distinct.values()) if distinct else 0


def lcm(a: int, b: int) -> int:
    """As `math.lcm`, for positive sizes."""
    for large, small in (a, b), (b, a):
        if not is_free(rest := large % small) and rest == 0:
            return large
    return applied(math.lcm, a, b)
