"""NumPy kernels for strings that lie in a heap: an array of bytes, with starts and lengths."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tilert.dtypes import INT64, UINT8
from tilert.region import Array

BATCH = 1 << 14
"""The most bytes, and the most strings, that are handled at once.

Each byte needs an int64 index, and this many indices fit in the cache.
"""
BATCH_BYTES = 12 * BATCH * INT64.itemsize
"""An upper bound on the bytes that one batch allocates."""


class _Batch(NamedTuple):
    """Bytes `start` to `stop` of a sequence of strings that are laid end to end."""

    start: int
    stop: int
    strings: slice
    """The strings that have bytes in the batch."""
    begins: Array
    """Where each of those strings begins. The first may begin before `start`."""
    counts: Array
    """How many bytes each of those strings has between `start` and `stop`."""

    def sources(self, starts: Array) -> Array:
        """The index of each of the batch's bytes, in a heap that has the strings at `starts`."""
        places = np.repeat(starts[self.strings] - self.begins, self.counts)
        places += np.arange(self.start, self.stop)
        return places


def _batches(ends: Array, start: int, stop: int) -> Iterator[_Batch]:
    """Cuts bytes `start` to `stop` of the strings that end at `ends` into batches.

    It stops at the last string's end, and skips runs of empty strings.
    """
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
    """Lays strings end to end, each followed by `separator`, and gives the bytes from `origin` on.

    `starts` says where each string lies in `heap`, and `ends` where its separator ends in the
    result. Zeros follow the last. For the heap b"abcde", starts (3, 0), ends (3, 7) and the
    separator b",", the result is b"de,abc,".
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
    """For each i, whether `heap` has the same `lengths[i]` bytes at `starts[i]` and `others[i]`."""
    same, ends = np.ones(lengths.shape, bool), lengths.cumsum()
    for batch in _batches(ends, 0, int(lengths.sum())):
        differ = np.flatnonzero(heap[batch.sources(starts)] != heap[batch.sources(others)])
        same[batch.strings][ends[batch.strings].searchsorted(differ + batch.start, "right")] = False
    return same
