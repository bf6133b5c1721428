"""Follows the axes of one tensor back through reshapes, transposes and broadcasting.

The cells of that tensor are numbered in row-major order, and a Digit is a part of that number.
A DigitOrder lists the digits along which another tensor varies, outermost first.
For a tensor y of shape (6, 5):

    value                                    order
    y = reshape(t)                (6, 5)     5..30, 1..5
    t = transpose(x, (1, 0, 2))   (2, 3, 5)  15..30, 5..15, 1..5
    x = a + b                     (3, 2, 5)  5..15, 15..30, 1..5
    b                             (2, 1)     15..30
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from tilert.graph.core import Value
from tilert.lowering import compose
from tilert.ops.movers import Reshape, Transpose


class Digit(NamedTuple):
    """An axis, or a part of one. A step along it passes `low` cells, and all its steps `high`."""

    low: int
    high: int

    @property
    def size(self) -> int:
        return self.high // self.low


DigitOrder: TypeAlias = tuple[Digit, ...]


class Placed(NamedTuple):
    """A value, and how it lies in the numbered tensor."""

    value: Value
    order: DigitOrder

    def __hash__(self) -> int:
        """Hashing the digits too would pin the free sizes in them."""
        return hash(self.value)


class Digits:
    """The digits of a tensor of `size` cells. They are split further as shapes call for it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._edges: list[int] = []
        """Where digits meet, in descending order."""
        self.whole: list[Digit] = []
        """The digits that may not be split."""

    def extra(self, size: int) -> Digit:
        """A digit for an axis that the numbered tensor lacks, such as one that a product sums."""
        self.whole.append(digit := Digit(self._size, self._size * size))
        return digit

    def finest(self, order: Iterable[Digit]) -> DigitOrder:
        """The same order with every split so far, and without digits of size 1."""
        parts: list[Digit] = []
        for low, high in order:
            for edge in self._edges:
                if low < edge < high:
                    parts.append(Digit(edge, high))
                    high = edge
            if low < high:
                parts.append(Digit(low, high))
        return tuple(parts)

    def by_axis(self, x: Placed) -> list[DigitOrder] | None:
        """The digits in each axis of a value. None if its shape needs a split that cannot be."""
        pending, axes, edges = list(self.finest(x.order)), list[DigitOrder](), []
        for size in reversed(x.value.shape):
            axis: DigitOrder = ()
            while size > 1:
                digit = pending.pop()
                if digit.size > size:
                    if digit.size % size or digit in self.whole:
                        return None
                    edges.append(edge := digit.low * size)
                    pending.append(Digit(edge, digit.high))
                    digit = Digit(digit.low, edge)
                elif size % digit.size:
                    return None
                axis, size = (digit, *axis), size // digit.size
            axes.insert(0, axis)
        self._edges = sorted(self._edges + edges, reverse=True)
        return axes

    def inputs(self, x: Placed) -> list[Placed] | None:
        """The inputs of a Reshape, a Transpose, or an operator that only broadcasts its inputs."""
        op, sources = x.value.op, x.value.inputs
        if isinstance(op, Reshape):
            return [Placed(sources[0], x.order)]
        if (axes := self.by_axis(x)) is None:
            return None
        if isinstance(op, Transpose):
            axes = [axes[op.order.index(axis)] for axis in range(len(axes))]
        return [broadcast(source, axes) for source in sources]

    def moved(self, x: Placed, order: DigitOrder) -> Value:
        """The value with an axis for each of its finest digits, which come in `order`."""
        held = self.finest(x.order)
        split = compose.reshape(x.value, [digit.size for digit in held])
        return compose.transpose(split, [held.index(f) for f in self.finest(order) if f in held])

    def arranged(self, x: Placed, axes: DigitOrder) -> Value:
        """The value with an axis for each of `axes`, of size 1 where it does not vary."""
        held = self.finest(x.order)
        shape = [digit.size if digit in held else 1 for digit in axes]
        is_in_order = held == tuple(digit for digit in axes if digit in held)
        return compose.reshape(x.value if is_in_order else self.moved(x, axes), shape)


def broadcast(x: Value, axes: Sequence[DigitOrder]) -> Placed:
    """Places a value that broadcasts against a tensor whose axes have these digits."""
    pairs = zip(axes[len(axes) - x.rank :], x.shape, strict=True)
    return Placed(x, tuple(digit for axis, size in pairs if size > 1 for digit in axis))
