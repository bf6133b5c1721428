"""Follows the axes of one tensor back through reshapes, transposes and broadcasting.

The cells of that tensor are numbered in row-major order, and a Factor is a digit of that number.
A Layout lists the factors along which another tensor varies, in the order in which it holds them.
For a tensor y of shape (6, 5):

    value                                    layout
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


class Factor(NamedTuple):
    """An axis, or a part of one. A step along it passes `low` cells, and all its steps `high`."""

    low: int
    high: int

    @property
    def size(self) -> int:
        return self.high // self.low


Layout: TypeAlias = tuple[Factor, ...]


class Placed(NamedTuple):
    """A value, and how it lies in the numbered tensor."""

    value: Value
    layout: Layout


class Factors:
    """The factors of a tensor of `size` cells. They are split further as shapes call for it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._edges: list[int] = []
        """Where factors meet, in descending order."""
        self.whole: list[Factor] = []
        """The factors that may not be split."""

    def extra(self, size: int) -> Factor:
        """A factor for an axis that the numbered tensor lacks, such as one that a product sums."""
        self.whole.append(factor := Factor(self._size, self._size * size))
        return factor

    def finest(self, layout: Iterable[Factor]) -> Layout:
        """The same layout with every split so far, and without factors of size 1."""
        parts: list[Factor] = []
        for low, high in layout:
            for edge in self._edges:
                if low < edge < high:
                    parts.append(Factor(edge, high))
                    high = edge
            if low < high:
                parts.append(Factor(low, high))
        return tuple(parts)

    def by_axis(self, x: Placed) -> list[Layout] | None:
        """The factors in each axis of a value. None if its shape needs a split that cannot be."""
        pending, axes, edges = list(self.finest(x.layout)), list[Layout](), []
        for size in reversed(x.value.shape):
            axis: Layout = ()
            while size > 1:
                factor = pending.pop()
                if factor.size > size:
                    if factor.size % size or factor in self.whole:
                        return None
                    edges.append(edge := factor.low * size)
                    pending.append(Factor(edge, factor.high))
                    factor = Factor(factor.low, edge)
                elif size % factor.size:
                    return None
                axis, size = (factor, *axis), size // factor.size
            axes.insert(0, axis)
        self._edges = sorted(self._edges + edges, reverse=True)
        return axes

    def inputs(self, x: Placed) -> list[Placed] | None:
        """The inputs of a Reshape, a Transpose, or an operator that only broadcasts its inputs."""
        op, sources = x.value.op, x.value.inputs
        if isinstance(op, Reshape):
            return [Placed(sources[0], x.layout)]
        if (axes := self.by_axis(x)) is None:
            return None
        if isinstance(op, Transpose):
            axes = [axes[op.order.index(axis)] for axis in range(len(axes))]
        return [broadcast(source, axes) for source in sources]

    def moved(self, x: Placed, layout: Layout) -> Value:
        """The value with an axis for each of its finest factors, in the order of `layout`."""
        held = self.finest(x.layout)
        split = compose.reshape(x.value, [factor.size for factor in held])
        return compose.transpose(split, [held.index(f) for f in self.finest(layout) if f in held])

    def arranged(self, x: Placed, axes: Layout) -> Value:
        """The value with an axis for each of `axes`, of size 1 where it does not vary."""
        held = self.finest(x.layout)
        shape = [factor.size if factor in held else 1 for factor in axes]
        is_in_order = held == tuple(factor for factor in axes if factor in held)
        return compose.reshape(x.value if is_in_order else self.moved(x, axes), shape)


def broadcast(x: Value, axes: Sequence[Layout]) -> Placed:
    """Places a value that broadcasts against a tensor whose axes have these factors."""
    pairs = zip(axes[len(axes) - x.rank :], x.shape, strict=True)
    return Placed(x, tuple(factor for axis, size in pairs if size > 1 for factor in axis))
