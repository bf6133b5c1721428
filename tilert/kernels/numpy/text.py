"""Strings as stretches of a heap of bytes. A stretch has a start and a length."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tilert.dtypes import INT64, UINT8
from tilert.region import Array

BATCH = 1 << 14
"""The most bytes, and the most strings, that are handled at once. Their indices fit the cache."""
BATCH_BYTES = 12 * BATCH * INT64.itemsize
"""At least what one batch allocates."""


class _Batch(NamedTuple):
    """Consecutive bytes of strings that are laid end to end."""

    start: int
    stop: int
    strings: slice
    begins: Array
    """Where each of the strings begins. The first may do so before `start`."""
    counts: Array
    """How many bytes each has between `start` and `stop`."""

    def sources(self, starts: Array) -> Array:
        """Where the bytes lie in a heap that has the strings at `starts`."""
        places = np.repeat(starts[self.strings] - self.begins, self.counts)
        places += np.arange(self.start, self.stop)
        return places


def _batches(ends: Array, start: int, stop: int) -> Iterator[_Batch]:
    """Covers bytes `start` to `stop`, as far as there are any. Runs of empty strings are leapt."""
    stop = min(stop, int(ends[-1])) if ends.size else 0
    while start < stop:
        limit = min(stop, start + BATCH)
        first, last = ends.searchsorted([start, limit - 1], "right").tolist()
        strings = slice(first, min(last + 1, first + BATCH))
        edges = np.concatenate([ends[first - 1 : first] if first else [0], ends[strings]])
        limit = min(limit, int(edges[-1]))
        yield _Batch(start, limit, strings, edges[:-1], np.diff(edges.clip(start, limit)))
        start = limit


def line_up(
    out: Array, origin: int, heap: Array, starts: Array, ends: Array, separator: bytes
) -> None:
    """Gives the bytes from `origin` on of all strings end to end, each with a separator after it.

    `ends` says where each separator ends. Zeros follow the last.
    """
    out[max(int(ends[-1]) - origin, 0) if ends.size else 0 :] = 0
    marks = np.frombuffer(separator, UINT8)
    for batch in _batches(ends, origin, origin + out.size):
        target = out[batch.start - origin : batch.stop - origin]
        if heap.size:
            heap.take(batch.sources(starts), out=target, mode="clip")
        if marks.size:
            begins = ends[batch.strings] - (marks.size + batch.start)
            firsts = begins.clip(0, target.size)
            counts = np.minimum(begins + marks.size, target.size) - firsts
            places = np.repeat(firsts + counts - counts.cumsum(), counts)
            places += np.arange(places.size)
            target[places] = marks[places - np.repeat(begins, counts)]


def same_bytes(heap: Array, starts: Array, others: Array, lengths: Array) -> Array:
    """For each length, whether the stretches at the two starts agree. All are flat."""
    same, ends = np.ones(lengths.shape, bool), lengths.cumsum()
    for batch in _batches(ends, 0, int(lengths.sum())):
        differ = np.flatnonzero(heap[batch.sources(starts)] != heap[batch.sources(others)])
        same[batch.strings][ends[batch.strings].searchsorted(differ + batch.start, "right")] = False
    return same
