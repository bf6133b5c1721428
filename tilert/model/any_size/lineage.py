"""Which axes of a model's inputs each axis of a tensor follows."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from tilert.graph.core import Value, ancestors
from tilert.ops.movers import Reshape

Roots: TypeAlias = frozenset[tuple[int, int]]
"""Axes of the model's inputs, each as the input's position and the axis."""

NO_ROOTS: Roots = frozenset()


class Factor(NamedTuple):
    """An axis is a list of these, so that a Reshape which undoes a merge tells the parts apart.

    After (8, H, W) -> (8, H * W), the last axis has a factor for H and one for W.
    """

    size: int
    roots: Roots


Factors: TypeAlias = list[Factor]


class Lineage:
    """Finds the Roots of a tensor's axes on demand, by following footprints from the inputs."""

    def __init__(self, inputs: Sequence[Value]) -> None:
        self._axes: dict[Value, list[Factors]] = {
            x: [[Factor(size, frozenset({(number, axis)}))] for axis, size in enumerate(x.shape)]
            for number, x in enumerate(inputs)
        }

    def roots(self, x: Value, axis: int) -> Roots:
        return _union(self._factors(x)[axis])

    def detach(self, x: Value, axes: Iterable[int]) -> None:
        """Notes that these axes have a fixed size, though they are part of one that has not."""
        factors = self._factors(x)
        for axis in axes:
            factors[axis] = [Factor(x.shape[axis], NO_ROOTS)]

    def _factors(self, x: Value) -> list[Factors]:
        for value in () if x in self._axes else ancestors([x], self._axes):
            if value not in self._axes:
                self._axes[value] = self._derive(value)
        return self._axes[x]

    def _derive(self, x: Value) -> list[Factors]:
        axes = [[Factor(size, NO_ROOTS)] for size in x.shape]
        if x.op is None or x.constant is not None or not x.spec.size:
            return axes
        if isinstance(x.op, Reshape):
            for sources, targets in x.op.runs(x.inputs[0].shape):
                factors = [factor for n in sources for factor in self._axes[x.inputs[0]][n]]
                for axis in targets:
                    axes[axis] = _take(factors, x.shape[axis])
            return axes
        for source, footprint in zip(x.inputs, x.op.footprint(x.spec, *x.input_specs), strict=True):
            for follow, size, factors in zip(
                footprint, source.shape, self._axes[source], strict=True
            ):
                if follow and (roots := _union(factors)):
                    had, extent = _union(axes[follow.axis]), x.shape[follow.axis]
                    if not had and size == extent:
                        axes[follow.axis] = factors
                    elif not roots <= had:
                        axes[follow.axis] = [Factor(extent, roots | had)]
        return axes


def _take(factors: Factors, size: int) -> Factors:
    """Removes the leading `size` from `factors`. Both parts of a split factor keep its roots."""
    taken: Factors = []
    while size > 1:
        first = factors.pop(0)
        if size % first.size == 0:
            taken.append(first)
            size //= first.size
        elif first.size % size == 0:
            factors.insert(0, first._replace(size=first.size // size))
            return [*taken, first._replace(size=size)]
        else:
            second = factors.pop(0)
            factors.insert(0, Factor(first.size * second.size, first.roots | second.roots))
    return taken


def _union(factors: Factors) -> Roots:
    return NO_ROOTS.union(*(factor.roots for factor in factors))
