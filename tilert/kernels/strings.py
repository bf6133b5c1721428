"""Converts tensors of Python strings to a heap of bytes, and back.

A heap is one array that holds the bytes of many strings, each known by its start and length. A str
is stored as UTF-8, in which a lone surrogate is written like any other code point.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from tilert.dtypes import INT64, TEXT, UINT8
from tilert.kernels.numpy.text import BATCH, line_up
from tilert.region import Array

String: TypeAlias = str | bytes

SHORT_STRING_BYTES = 24
"""Up to this mean length, strings are decoded faster by one `split` than by a slice for each."""


def to_bytes(string: String) -> bytes:
    return string if isinstance(string, bytes) else string.encode("utf-8", "surrogatepass")


def to_str(string: String | memoryview) -> str:
    """Raises UnicodeDecodeError for bytes that are not UTF-8."""
    return string if isinstance(string, str) else str(string, "utf-8", "surrogatepass")


def text_array(strings: Iterable[Any], shape: Sequence[int]) -> Array:
    """An array of `shape` whose elements are the given Python objects."""
    return np.fromiter(strings, TEXT).reshape(shape)


def is_binary(array: Array) -> bool:
    """Whether `array` holds bytes objects. Only the first is looked at, so all must agree."""
    return array.dtype == TEXT and array.size > 0 and isinstance(array.flat[0], bytes)


def spelled(array: Array, *, binary: bool) -> Array:
    """`array` with every string as bytes if `binary`, and else with every string as str.

    If any string is not valid UTF-8, all become bytes regardless.
    """
    if array.dtype != TEXT or set(map(type, array.flat)) <= {bytes if binary else str}:
        return array
    if not binary:
        with suppress(UnicodeDecodeError):
            return text_array(map(to_str, array.flat), array.shape)
    return text_array(map(to_bytes, array.flat), array.shape)


def joined(separator: String, strings: Sequence[Any]) -> String:
    """Joins the strings. The result is bytes if any of them or the separator is, and else str."""
    with suppress(TypeError):
        return separator.join(strings)
    return to_bytes(separator).join(map(to_bytes, strings))


def encode(array: Array, heap: bytearray) -> tuple[Array, Array]:
    """Appends the strings to `heap`, and returns their starts and lengths."""
    flat = array.reshape(-1)
    starts, lengths = np.empty(flat.size, INT64), np.empty(flat.size, INT64)
    for first in range(0, flat.size, BATCH):
        batch = slice(first, first + BATCH)
        strings = flat[batch].tolist()
        data = to_bytes(joined(b"\0" if isinstance(strings[0], bytes) else "\0", strings))
        if data.count(0) < len(strings):
            # If no string holds a NUL of its own, the NULs mark where the strings end.
            ends = np.flatnonzero(np.frombuffer(data, UINT8) == 0)
            lengths[batch] = np.diff(ends, prepend=-1, append=len(data)) - 1
        else:
            lengths[batch] = list(map(len, map(to_bytes, strings)))
        starts[batch] = len(heap) + (lengths[batch] + 1).cumsum() - lengths[batch] - 1
        heap += data
    return starts.reshape(array.shape), lengths.reshape(array.shape)


def decode(starts: Array, lengths: Array, heap: Array, *, binary: bool) -> Array:
    """Reads strings from `heap`: as bytes if `binary` or if any is not UTF-8, and else as str."""
    strings, firsts, sizes = np.empty(starts.size, TEXT), starts.reshape(-1), lengths.reshape(-1)
    try:
        for first in range(0, starts.size, BATCH):
            batch = slice(first, first + BATCH)
            found = _strings(firsts[batch], sizes[batch], heap, binary)
            strings[batch] = text_array(found, [-1])
    except UnicodeDecodeError:
        return decode(starts, lengths, heap, binary=True)
    return strings.reshape(starts.shape)


def _strings(starts: Array, lengths: Array, heap: Array, binary: bool) -> Iterable[String]:
    """Decodes one batch. Short strings are joined by NULs and split, unless one holds a NUL."""
    if lengths.mean() <= SHORT_STRING_BYTES:
        ends = (lengths + 1).cumsum()
        lined = np.empty(ends[-1] - 1, UINT8)
        line_up(lined, 0, heap, starts, ends, b"\0")
        if (data := lined.tobytes()).count(0) < starts.size:
            return data.split(b"\0") if binary else to_str(data).split("\0")
    view, bounds = heap.data, zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
    stretches = (view[start:stop] for start, stop in bounds)
    return map(bytes, stretches) if binary else map(to_str, stretches)
