"""Whether writing to one array or file could change another."""

import mmap
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tilert.region import Array
from tilert.storage.chunked import folder_of, is_chunked
from tilert.storage.piecewise import Source

MAX_WORK = 1 << 20
"""The exact answer for strided arrays can take exponential time. Beyond this, they overlap."""


def overlap(first: Any, second: Any) -> bool:
    """For arrays, Zarr arrays and paths. A folder overlaps all that is in it."""
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return _share_cells(first, second)
    if is_chunked(first) and is_chunked(second):
        stores = [getattr(x, "store", x) for x in (first, second)]
        if stores[0] is stores[1]:
            return getattr(first, "path", "") == getattr(second, "path", "")
    return _nested(_location(first), _location(second))


def _share_cells(first: Array, second: Array) -> bool:
    one, other = _mapping(first), _mapping(second)
    if one is None or other is None or one is other:
        try:
            return bool(np.shares_memory(first, second, max_work=MAX_WORK))  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True
    starts, stops = zip(_span(first, one), _span(second, other), strict=True)
    return _nested(_location(one), _location(other)) and max(starts) < min(stops)


def _mapping(array: Any) -> "np.memmap[Any, Any] | None":
    """The memmap that it is a view of."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap) else None


def _span(array: Array, mapping: "np.memmap[Any, Any]") -> list[int]:
    """Where its bytes start and stop in the file."""
    return [edge - mapping.ctypes.data + mapping.offset for edge in byte_bounds(array)]


def _location(value: Any) -> Path | None:
    if isinstance(value, np.ndarray):
        name = getattr(_mapping(value), "filename", None)
        return Path(name) if name else None
    if isinstance(value, os.PathLike):
        return Path(value)
    return value.path if isinstance(value, Source) else folder_of(value)


def _nested(first: Path | None, second: Path | None) -> bool:
    if first is None or second is None:
        return False
    with suppress(OSError):
        if first.samefile(second):
            return True
    first, second = Path(os.path.realpath(first)), Path(os.path.realpath(second))
    return first.is_relative_to(second) or second.is_relative_to(first)
