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

ShapeTrace: TypeAlias = Callable[[list[Shape]], list[Shape] | None]
"""Maps the inputs' shapes to the outputs'. It returns an empty list if data decides those, and
None if the network refuses the inputs."""

MAX_CHANNELS = 4
"""An axis declared with at most this many cells holds colours or the like, and is no length."""
PERIODS = (2, 4, 8, 16, 32, 64, 128, 256, 512, 3, 6, 12, 24, 48, 96, 5, 10, 20, 40, 160, 7, 14, 56)
"""Sizes are rounded up to multiples of these numbers of cells, in this order."""
MAX_TRIES = 64
"""A search tries at most this many consecutive sizes of an axis."""
PROBE_STEPS = (768, 640, 448, 256, 64, 32, 16, 8, 4, 2)
"""An input grows by one of these numbers of cells to show which output axes grow with it.
Most periods divide one of the first four."""


def fits(shape: Shape, declared: Sizes | None) -> bool:
    """Whether `shape` has the `declared` sizes, where None allows any size or any shape."""
    if declared is None or shape == declared:
        return True
    return len(shape) == len(declared) and all(
        want in (None, size) for size, want in zip(shape, declared, strict=True)
    )


def length_axes(stored: Sizes, shape: Sizes) -> list[int]:
    """Returns the axes that are neither batch nor channels, such as height and width.

    The `stored` sizes decide which axis holds the channels, and `shape` breaks a tie.
    """
    rank = len(shape)
    axes = [axis for axis, size in enumerate(stored) if size is None or size > MAX_CHANNELS]
    if rank < 4:
        return axes
    channels = min(1, rank - 1, key=lambda axis: (stored[axis] or inf, shape[axis] or inf))
    if stored[channels] is None and shape[channels] is None:
        channels = 0
    return [axis for axis in axes if axis not in (0, channels)]


class SizeSearch:
    """Searches for input sizes, near the given ones, that a network accepts.

    It varies lengths. A length is one of an input's `length_axes`, together with the axes of other
    inputs that have the same position and size. An image (1, 3, 30, 50) and its mask (1, 1, 30, 50)
    have two lengths, so `given` is (30, 50). If the network takes multiples of 8, `above` finds
    (32, 56) and `below` finds (24, 48).
    """

    def __init__(
        self,
        trace: ShapeTrace,
        shapes: Sequence[Shape],
        stored: Sequence[Sizes],
        declared: Sequence[Sizes | None],
    ) -> None:
        """The sequences hold each input's given shape, saved sizes and required sizes."""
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
        """Returns the inputs' shapes when the lengths have these `sizes`."""
        shapes = list(self._shapes)
        for ((axis, _), inputs), size in zip(self._lengths.items(), sizes, strict=True):
            for number in inputs:
                shapes[number] = replace_at(shapes[number], axis, size)
        return shapes

    def above(self) -> Shape | None:
        """Returns the nearest accepted sizes that are no smaller than those given, if any."""
        if (sizes := self._first(self._rounded_up())) is None:
            return None
        for length, given in enumerate(self.given):
            nearer = range(given, min(sizes[length], given + MAX_TRIES))
            sizes = self._first(replace_at(sizes, length, size) for size in nearer) or sizes
        return sizes

    def below(self, above: Shape) -> Shape | None:
        """Returns the nearest accepted sizes that are no larger, starting from those `above`."""
        sizes = above
        for length, given in enumerate(self.given):
            smaller = range(given, max(given - MAX_TRIES, 0), -1)
            if not (found := self._first(replace_at(sizes, length, size) for size in smaller)):
                return None
            sizes = found
        return sizes

    def cropped(self, padded: Shape, outputs: Sequence[Shape]) -> list[Shape]:
        """Returns the shapes to which `outputs`, computed for `padded` sizes, are cropped.

        An axis is cropped if it follows one length alone. How it does so is measured at round
        sizes, where no stride has left a remainder.
        """
        aligned = (tuple(round_up(size, step) for size in padded) for step in PROBE_STEPS[:4])
        base = self._first(aligned, only_declared=False) or padded
        kept: dict[tuple[int, int], list[int]] = {}
        for length, given in enumerate(self.given):
            measured = list(self._measured_crops(base, length, given, outputs))
            guessed = self._guessed_crops(length, given, padded[length], outputs)
            for place, size in measured or guessed:
                kept.setdefault(place, []).append(size)
        shapes = list(outputs)
        for (number, axis), (size, *others) in kept.items():
            if not others and 0 < size < shapes[number][axis]:
                shapes[number] = replace_at(shapes[number], axis, size)
        return shapes

    def _measured_crops(
        self, base: Shape, length: int, given: int, outputs: Sequence[Shape]
    ) -> Iterator[tuple[tuple[int, int], int]]:
        """Yields each (output, axis) that grows with a length, and its size at the `given` one."""
        longer = (replace_at(base, length, base[length] + step) for step in PROBE_STEPS)
        probe = self._first(longer, only_declared=False)
        before, after = self._outputs(base), probe and self._outputs(probe)
        ranks = [list(map(len, shapes or ())) for shapes in (before, after, outputs)]
        if not (probe and before and after and ranks[0] == ranks[1] == ranks[2]):
            return
        for number, shapes in enumerate(zip(before, after, strict=True)):
            for axis, (short, long) in enumerate(zip(*shapes, strict=True)):
                if slope := Fraction(long - short, probe[length] - base[length]):
                    yield (number, axis), ceil(short + slope * (given - base[length]))

    def _guessed_crops(
        self, length: int, given: int, padded: int, outputs: Sequence[Shape]
    ) -> Iterator[tuple[tuple[int, int], int]]:
        """Stands in for `_measured_crops` where tracing other sizes tells nothing.

        An output's axis is taken to follow the input's axis at the same position, if its size is a
        whole multiple or a whole fraction of the `padded` one.
        """
        (axis, _), (first, *_) = list(self._lengths.items())[length]
        for number, shape in enumerate(outputs):
            if len(shape) == len(self._shapes[first]):
                ratio = Fraction(shape[axis], padded)
                if 1 in (ratio.numerator, ratio.denominator) and shape[axis] > MAX_CHANNELS:
                    yield (number, axis), ceil(ratio * given)

    def _rounded_up(self) -> Iterator[Shape]:
        """Yields candidate sizes that are no smaller than those given, the likeliest first.

        Accepted sizes may lie past the multiples of a period: by one cell where a network aligns
        corners, and by more where its convolutions have no padding.
        """
        given = self.given
        yield given
        for offset in (0, 1):
            for period in PERIODS:
                yield tuple(round_up(size - offset, period) + offset for size in given)
        for extra in range(MAX_TRIES):
            yield tuple(size + (extra - size) % MAX_TRIES for size in given)
        yield (round_up(max(given, default=0), MAX_TRIES),) * len(given)
        saved = (self._stored[inputs[0]][axis] for (axis, _), inputs in self._lengths.items())
        yield tuple(max(size, other or 0) for size, other in zip(given, saved, strict=True))

    def _first(self, candidates: Iterable[Shape], *, only_declared: bool = True) -> Shape | None:
        """Returns the first candidate that the network accepts.

        With `only_declared`, it must also fit the sizes that the inputs declare.
        """
        for sizes in candidates:
            is_allowed = not only_declared or all(map(fits, self.shapes(sizes), self._declared))
            if is_allowed and self._outputs(sizes) is not None:
                return sizes
        return None

    def _outputs(self, sizes: Shape) -> list[Shape] | None:
        if sizes not in self._traced:
            self._traced[sizes] = self._trace(self.shapes(sizes))
        return self._traced[sizes]
