"""Reads the bytes of segments, with one read for those that lie together in their file."""

import os
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from threading import Lock
from typing import IO

from tilert.storage.piecewise import PIECE_BYTES, PIECE_COPIES
from tilert.storage.tiff.segments import Segment
from tilert.storage.urls import Location, Url

GAP_BYTES = 4 << 10
"""One read passes over a gap of up to this size. GDAL puts a few bytes around each tile, and the
tile of the mask after it."""
READ_BYTES = PIECE_BYTES // PIECE_COPIES
"""The most that one read takes, unless a single segment is larger."""


class Fetcher:
    """A local file is open only during a read. That of a URL is kept, since it holds no
    descriptor, and opening it again would cost a request."""

    def __init__(self) -> None:
        self._remote: dict[tuple[int, Url], tuple[IO[bytes], Lock]] = {}

    def fetch(self, segments: Sequence[Segment]) -> Iterator[tuple[int, bytes]]:
        """The position of each segment in the sequence, and its bytes, in the order of the file."""
        order = sorted(enumerate(segments), key=lambda x: (str(x[1].place), x[1].offset))
        yield from ((number, b"") for number, segment in order if not segment.nbytes)
        stored = (x for x in order if x[1].nbytes)
        for place, in_file in groupby(stored, lambda x: x[1].place):
            for start, stop, members in _joined(list(in_file)):
                data = self._read(place, start, stop - start)
                if len(data) != stop - start:
                    raise ValueError("its pixels end early")
                for number, segment in members:
                    first = segment.offset - start
                    yield number, data[first : first + segment.nbytes]

    def _read(self, place: Location, offset: int, nbytes: int) -> bytes:
        if isinstance(place, Path):
            with place.open("rb") as local:
                # A damaged byte count may be far larger than the file, and than all memory.
                available = max(local.seek(0, os.SEEK_END) - offset, 0)
                local.seek(offset)
                return local.read(min(nbytes, available))
        key = os.getpid(), place  # A forked process cannot use its parent's connections.
        if key not in self._remote:
            self._remote[key] = place.open(), Lock()
        file, lock = self._remote[key]
        with lock:
            file.seek(offset)
            return file.read(nbytes)


def _joined(
    segments: list[tuple[int, Segment]],
) -> Iterator[tuple[int, int, list[tuple[int, Segment]]]]:
    """Ranges of bytes, each with the numbered segments in it. Those come sorted by offset."""
    first, start, stop = 0, segments[0][1].offset, segments[0][1].offset
    for at, (_, segment) in enumerate(segments):
        end = segment.offset + segment.nbytes
        if at and (segment.offset - stop > GAP_BYTES or end - start > READ_BYTES):
            yield start, stop, segments[first:at]
            first, start, stop = at, segment.offset, end
        stop = max(stop, end)
    yield start, stop, segments[first:]
