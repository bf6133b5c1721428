"""Repeats a run whose shapes stay the same, without looking its segments and plans up again.

A streaming model is called every few milliseconds, and computes for less time than those lookups
take. It often branches on a small input, such as a sampling rate. The segments before the last then
give the same results for as long as that input stays the same, and so are skipped too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilert.dtypes import TEXT
from tilert.region import Array
from tilert.runtime.program import Program

MAX_PINNED_BYTES = 256
"""An input that earlier segments read is compared at every run, and so must be no larger."""


class SegmentRun(NamedTuple):
    """One segment as it has been run. Arrays are numbered as in `segments.py`."""

    numbers: Sequence[int]
    arrays: Sequence[Any]
    """The numbers and the values of its inputs."""
    read: Sequence[int]
    """The numbers of the arrays that the trace has read after it."""
    program: Program | None
    """None if the next run of this shape may take another, or if it may give another result."""


class Shortcut:
    """The last segment's program, and what a run must have in common with an earlier one for it."""

    def __init__(
        self, names: tuple[str, ...], values: Sequence[Array], runs: Sequence[SegmentRun]
    ) -> None:
        *earlier, (numbers, arrays, _, program) = runs
        assert program
        self.program, self._names, self._forms = program, names, _forms(values)
        self._pinned = [(n, values[n].tobytes()) for n in _pinned(earlier, len(values))]
        inputs = zip(numbers, arrays, strict=True)
        self._sources: list[Any] = [n if n < len(values) else x for n, x in inputs]
        """For each input of the program, the position of the run's input, or an earlier result."""

    @classmethod
    def of(
        cls, names: tuple[str, ...], values: Sequence[Any], runs: Sequence[SegmentRun]
    ) -> "Shortcut | None":
        """A shortcut that repeats a run of the model in these segments, if there can be one."""
        if not all(x.program for x in runs) or any(x.dtype == TEXT for x in values):
            return None
        computed = [x for n, x in zip(*runs[-1][:2], strict=True) if n >= len(values)]
        kept = [*(values[n] for n in _pinned(runs[:-1], len(values))), *computed]
        is_small = all(type(x) is np.ndarray and x.nbytes <= MAX_PINNED_BYTES for x in kept)
        is_pure = not any(x.program and x.program.executable.has_custom_op for x in runs[:-1])
        is_plain = all(type(x) is np.ndarray for x in values)
        return cls(names, values, runs) if is_small and is_pure and is_plain else None

    def inputs(self, names: tuple[str, ...], values: Sequence[Any]) -> list[Array] | None:
        """The program's inputs for a run that asks for `names`. None if it does not serve that."""
        if names != self._names or _forms(values) != self._forms:
            return None
        for position, contents in self._pinned:
            if values[position].tobytes() != contents:
                return None
        return [values[x] if type(x) is int else x for x in self._sources]


def _forms(values: Sequence[Any]) -> list[object]:
    return [(type(x), x.shape, x.dtype) for x in values]


def _pinned(runs: Sequence[SegmentRun], inputs: int) -> set[int]:
    """The positions of the model's inputs that these segments depend on."""
    return {n for run in runs for n in (*run.numbers, *run.read) if n < inputs}
