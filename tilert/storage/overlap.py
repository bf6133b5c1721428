"""Finds out whether writing to one array or file could change another.

A place is an array, a Zarr array, a Source or a path. Places are indexed by their files and sorted
by their bytes, so that only those that lie close together are compared.
"""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilert.region import Array, byte_bounds
from tilert.storage.chunked import folder_of, is_chunked
from tilert.storage.mapping import memmap_of
from tilert.storage.piecewise import Source

MAX_WORK = 1 << 20
"""The candidate solutions that `numpy.shares_memory` may try, which could take exponential time.
Arrays that need more are taken to overlap."""

Pair = tuple[int, int]


def find_overlap(written: Sequence[Any], read: Sequence[Any]) -> Pair | None:
    """The positions in `[*written, *read]` of two places that overlap, the lower one first.

    Places that are only read may overlap each other. A folder overlaps all that is in it.
    """
    places = [*written, *read]
    pairs = _sharing_bytes(places, len(written))
    if not all(isinstance(place, np.ndarray) for place in places):
        pairs = chain(_sharing_a_file(places, len(written)), pairs)
    return next(((min(pair), max(pair)) for pair in pairs), None)


def _sharing_a_file(places: Sequence[Any], written: int) -> Iterator[Pair]:
    """Pairs of which at least one place is a whole file, folder or Zarr array."""
    wholes: dict[Hashable, list[int]] = defaultdict(list)
    mapped: dict[Hashable, list[int]] = defaultdict(list)
    inside: dict[Hashable, list[int]] = defaultdict(list)
    identities = [_identities(place) for place in places]
    folders = [[up for x in own if isinstance(x, Path) for up in x.parents] for own in identities]
    for number, place in enumerate(places):
        for identity in identities[number]:
            (mapped if isinstance(place, np.ndarray) else wholes)[identity].append(number)
        for folder in folders[number]:
            inside[folder].append(number)
    for number in range(written):
        found = [wholes[identity] for identity in (*identities[number], *folders[number])]
        if not isinstance(places[number], np.ndarray):
            found += [index[x] for index in (mapped, inside) for x in identities[number]]
        yield from ((number, other) for other in chain(*found) if other != number)


def _identities(place: Any) -> list[Hashable]:
    """Keys of which two places share one if they are in the same file or Zarr array."""
    found: list[Hashable] = []
    if is_chunked(place):
        found.append(("store", id(getattr(place, "store", place)), getattr(place, "path", "")))
    for file in _files(place):
        found.append(Path(os.path.realpath(file)))
        with suppress(OSError):
            status = file.stat()
            found.append(("inode", status.st_dev, status.st_ino))
    return found


def _files(place: Any) -> Sequence[Path]:
    if isinstance(place, np.ndarray):
        name = getattr(memmap_of(place), "filename", None)
    elif isinstance(place, Source):
        return place.files
    else:
        name = place if isinstance(place, os.PathLike) else folder_of(place)
    return [Path(name)] if name else []


class _ArraySpan(NamedTuple):
    """The bytes from an array's first to its last, in memory or in a file."""

    start: int
    stop: int
    number: int
    array: Array


def _sharing_bytes(places: Sequence[Any], written: int) -> Iterator[Pair]:
    """Pairs of arrays. Two mappings of one file meet in that file, and not in memory."""
    spaces: dict[Hashable, list[_ArraySpan]] = defaultdict(list)
    for number, array in enumerate(places):
        if isinstance(array, np.ndarray) and array.size:
            start, stop = byte_bounds(array)
            spaces["memory"].append(_ArraySpan(start, stop, number, array))
            if (mapping := memmap_of(array)) is not None:
                shift = mapping.offset - mapping.ctypes.data
                for identity in _identities(array):
                    spaces[identity].append(_ArraySpan(start + shift, stop + shift, number, array))
    for spans in spaces.values():
        for group in _entangled(spans):
            for first in (span for span in group if span.number < written):
                for second in group:
                    if first.number < second.number and _share_cells(first, second):
                        yield first.number, second.number


def _entangled(spans: Sequence[_ArraySpan]) -> Iterator[list[_ArraySpan]]:
    """Groups of two or more arrays, such that arrays of different groups share no byte.

    The columns of a 3x2 matrix of bytes have the spans 0-5 and 1-6, which intersect. Modulo their
    stride of 2 they have the spans 0-1 and 1-2, which shows that they are disjoint.
    """
    for group in _intersecting((span.start, span.stop, span) for span in spans):
        if len(group) == 1:
            continue
        for period in sorted({abs(stride) for stride in group[0].array.strides} - {0})[::-1]:
            folded = [_folded(span, group[0].start, period) for span in group]
            parts = _intersecting(folded)
            if len(parts) > 1 and all(stop <= period for _, stop, _ in folded):
                yield from chain.from_iterable(map(_entangled, parts))
                break
        else:
            yield group


def _folded(span: _ArraySpan, origin: int, period: int) -> tuple[int, int, _ArraySpan]:
    """Where an array's bytes start and stop, modulo `period`. A stop beyond that wraps around."""
    axes = zip(span.array.shape, span.array.strides, strict=True)
    reach = sum((size - 1) * abs(stride) for size, stride in axes if stride % period)
    start = (span.start - origin) % period
    return start, start + reach + span.array.itemsize, span


def _intersecting(intervals: Iterable[tuple[int, int, _ArraySpan]]) -> list[list[_ArraySpan]]:
    """Groups spans whose (start, stop) intervals are connected."""
    groups: list[list[_ArraySpan]] = []
    reached = 0
    for start, stop, span in sorted(intervals, key=lambda interval: interval[0]):
        if start >= reached:
            groups.append([])
        groups[-1].append(span)
        reached = max(reached, stop)
    return groups


def _share_cells(first: _ArraySpan, second: _ArraySpan) -> bool:
    one, other = memmap_of(first.array), memmap_of(second.array)
    if one is not None and other is not None and one is not other:
        return max(first.start, second.start) < min(first.stop, second.stop)
    try:
        return bool(np.shares_memory(first.array, second.array, max_work=MAX_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
