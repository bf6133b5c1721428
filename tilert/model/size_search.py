"""Finds the sizes that a network can take, by tracing it at candidates.

Networks accept sizes that recur with a period: the product of their strides. So the search first
rounds all sizes up together until some are accepted, then looks for the nearest of each in turn.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from math import ceil, inf
from typing import TypeAlias

from tilert.ops.base import replace_at
from tilert.region import Shape, Sizes, round_up

Trace: TypeAlias = Callable[[list[Shape]], list[Shape] | None]
"""The outputs' shapes for the inputs'; none if data decides them; None if the network refuses."""

MAX_CHANNELS = 4
"""An axis that is declared this short holds colours or the like, not a length."""
PERIODS = (2, 4, 8, 16, 32, 64, 128, 256, 512, 3, 6, 12, 24, 48, 96, 5, 10, 20, 40, 160, 7, 14, 56)
REACH = 64
"""How many sizes in a row are tried."""
STEPS = (768, 640, 448, 256, 64, 32, 16, 8, 4, 2)
"""Changes of a size that show which outputs follow it. The first few span most periods."""


def fits(shape: Shape, declared: Sizes | None) -> bool:
    if declared is None or shape == declared:
        return True
    return len(shape) == len(declared) and all(
        want in (None, size) for size, want in zip(shape, declared, strict=True)
    )


def length_axes(stored: Sizes, shape: Sizes) -> list[int]:
    """The axes that are neither batch nor channels, by the `stored` sizes, then by those given."""
    rank = len(shape)
    axes = [axis for axis, size in enumerate(stored) if size is None or size > MAX_CHANNELS]
    if rank < 4:
        return axes
    channels = min(1, rank - 1, key=lambda axis: (stored[axis] or inf, shape[axis] or inf))
    if stored[channels] is None and shape[channels] is None:
        channels = 0
    return [axis for axis in axes if axis not in (0, channels)]


class SizeSearch:
    """A length is an axis, with those of other inputs that have its position and size."""

    def __init__(
        self,
        trace: Trace,
        shapes: Sequence[Shape],
        stored: Sequence[Sizes],
        declared: Sequence[Sizes | None],
    ) -> None:
        """Of each input: the shape given, the sizes as saved, and those that it must have."""
        self._declared = declared
        self._trace, self._shapes, self._stored = trace, shapes, stored
        lengths: dict[tuple[int, int], list[int]] = {}
        for number, shape in enumerate(shapes):
            for axis in (axis for axis in length_axes(stored[number], shape) if shape[axis]):
                lengths.setdefault((axis, shape[axis]), []).append(number)
        self._lengths = lengths
        self._traced: dict[Shape, list[Shape] | None] = {}
        self.given: Shape = tuple(size for _, size in lengths)

    def shapes(self, sizes: Shape) -> list[Shape]:
        """Those of the inputs, with these sizes for the lengths."""
        shapes = list(self._shapes)
        for ((axis, _), inputs), size in zip(self._lengths.items(), sizes, strict=True):
            for number in inputs:
                shapes[number] = replace_at(shapes[number], axis, size)
        return shapes

    def above(self) -> Shape | None:
        """The nearest accepted sizes that are no smaller."""
        if (sizes := self._first(self._rounded())) is None:
            return None
        for length, given in enumerate(self.given):
            nearer = range(given, min(sizes[length], given + REACH))
            sizes = self._first(replace_at(sizes, length, size) for size in nearer) or sizes
        return sizes

    def below(self, above: Shape) -> Shape | None:
        """The nearest accepted sizes that are no larger."""
        sizes = above
        for length, given in enumerate(self.given):
            smaller = range(given, max(given - REACH, 0), -1)
            if not (found := self._first(replace_at(sizes, length, size) for size in smaller)):
                return None
            sizes = found
        return sizes

    def cropped(self, padded: Shape, outputs: Sequence[Shape]) -> list[Shape]:
        """The part of each output that stands for the given sizes, when computed for `padded`.

        An axis is cropped if it follows one length alone. How it does so is measured at round
        sizes, where no stride has left a remainder.
        """
        aligned = (tuple(round_up(size, step) for size in padded) for step in STEPS[:4])
        base = self._first(aligned, only_declared=False) or padded
        kept: dict[tuple[int, int], list[int]] = {}
        for length, given in enumerate(self.given):
            followers = list(self._followers(base, length, given, outputs))
            for place, size in followers or self._lookalikes(
                length, given, padded[length], outputs
            ):
                kept.setdefault(place, []).append(size)
        shapes = list(outputs)
        for (number, axis), (size, *others) in kept.items():
            if not others and 0 < size < shapes[number][axis]:
                shapes[number] = replace_at(shapes[number], axis, size)
        return shapes

    def _followers(
        self, base: Shape, length: int, given: int, outputs: Sequence[Shape]
    ) -> Iterator[tuple[tuple[int, int], int]]:
        """The (output, axis) that grow with a length, each with its size for the `given` one."""
        longer = (replace_at(base, length, base[length] + step) for step in STEPS)
        probe = self._first(longer, only_declared=False)
        before, after = self._outputs(base), probe and self._outputs(probe)
        ranks = [list(map(len, shapes or ())) for shapes in (before, after, outputs)]
        if not (probe and before and after and ranks[0] == ranks[1] == ranks[2]):
            return
        for number, shapes in enumerate(zip(before, after, strict=True)):
            for axis, (short, long) in enumerate(zip(*shapes, strict=True)):
                if slope := Fraction(long - short, probe[length] - base[length]):
                    yield (number, axis), ceil(short + slope * (given - base[length]))

    def _lookalikes(
        self, length: int, given: int, padded: int, outputs: Sequence[Shape]
    ) -> Iterator[tuple[tuple[int, int], int]]:
        """Where other sizes tell nothing: the same axis, if it is a multiple or a fraction."""
        (axis, _), (first, *_) = list(self._lengths.items())[length]
        for number, shape in enumerate(outputs):
            if len(shape) == len(self._shapes[first]):
                ratio = Fraction(shape[axis], padded)
                if 1 in (ratio.numerator, ratio.denominator) and shape[axis] > MAX_CHANNELS:
                    yield (number, axis), ceil(ratio * given)

    def _rounded(self) -> Iterator[Shape]:
        """A period may be offset: by one where corners align, and by more without padding."""
        given = self.given
        yield given
        for offset in (0, 1):
            for period in PERIODS:
                yield tuple(round_up(size - offset, period) + offset for size in given)
        for extra in range(REACH):
            yield tuple(size + (extra - size) % REACH for size in given)
        yield (round_up(max(given, default=0), REACH),) * len(given)
        saved = (self._stored[inputs[0]][axis] for (axis, _), inputs in self._lengths.items())
        yield tuple(max(size, other or 0) for size, other in zip(given, saved, strict=True))

    def _first(self, candidates: Iterable[Shape], *, only_declared: bool = True) -> Shape | None:
        """The first that the network accepts."""
        for sizes in candidates:
            is_allowed = not only_declared or all(map(fits, self.shapes(sizes), self._declared))
            if is_allowed and self._outputs(sizes) is not None:
                return sizes
        return None

    def _outputs(self, sizes: Shape) -> list[Shape] | None:
        if sizes not in self._traced:
            self._traced[sizes] = self._trace(self.shapes(sizes))
        return self._traced[sizes]
