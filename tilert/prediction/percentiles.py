"""Finds exact percentiles of a source that does not fit in memory, by radix selection.

Values are read as unsigned keys in the same order. A first pass counts the keys' top 16 bits, which
tells in which bin each wanted rank lies. Each further pass counts the next 16 bits, of only the
keys in those bins. So 16-bit values take one pass, float32 two and float64 four.

With decimal digits for bits: to find rank 2, counted from 0, among 17, 42, 45, 48 and 93, count
the tens. One key lies below the forties and three in them, so it is rank 1 of those. Their ones are
2, 5 and 8, which gives 45.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from math import ceil, floor
from typing import Any

import numpy as np

from tilert.dtypes import DType
from tilert.region import Array

DIGIT_BITS = 16
KEPT_HISTOGRAMS = 64
"""The most histograms of one pass, at half a MiB each. More channels take more passes."""

Values = Callable[[Sequence[int]], Iterable[tuple[int, Array]]]
"""Reads the source once, and gives runs of the values of some channels, each with its channel."""


def percentiles(values: Values, channels: int, dtype: DType, wanted: Sequence[float]) -> Array:
    """As `numpy.percentile`, of shape (wanted, channels). A channel with no values gets NaN."""
    found = np.full((len(wanted), channels), np.nan)
    step = KEPT_HISTOGRAMS // (2 * len(wanted))
    for first in range(0, channels, step):
        group = range(first, min(first + step, channels))
        for channel, numbers in _of_group(values, group, dtype, wanted):
            found[:, channel] = numbers
    return found


def _of_group(
    values: Values, channels: Sequence[int], dtype: DType, wanted: Sequence[float]
) -> Iterator[tuple[int, list[float]]]:
    bits = min(DIGIT_BITS, 8 * dtype.itemsize)
    shifts = range(8 * dtype.itemsize - bits, -1, -bits)
    counts = _histograms(values, {channel: {0} for channel in channels}, shifts[0], bits)
    totals = {channel: int(counts[channel, 0].sum()) for channel in channels}
    places = {x: [(n - 1) * share / 100 for share in wanted] for x, n in totals.items() if n}
    ranks = {(x, edge(at)) for x in places for at in places[x] for edge in (floor, ceil)}
    searches = {(channel, rank): (0, rank) for channel, rank in ranks}
    """For each rank of a channel, the top bits of its key so far, and its rank among such keys."""
    for shift in shifts:
        if shift != shifts[0]:
            prefixes: dict[int, set[int]] = {channel: set() for channel in places}
            for (channel, _), (prefix, _) in searches.items():
                prefixes[channel].add(prefix)
            counts = _histograms(values, prefixes, shift, bits)
        for search, (prefix, rank) in searches.items():
            below = np.concatenate([[0], counts[search[0], prefix].cumsum()])
            digit = int(below.searchsorted(rank, "right")) - 1
            searches[search] = prefix << bits | digit, rank - int(below[digit])
    ranked = {search: _value(key, dtype) for search, (key, _) in searches.items()}
    for channel, own in places.items():
        pairs = ((at % 1, ranked[channel, floor(at)], ranked[channel, ceil(at)]) for at in own)
        yield channel, [low + (high - low) * share for share, low, high in pairs]


def _histograms(
    values: Values, prefixes: dict[int, set[int]], shift: int, bits: int
) -> dict[tuple[int, int], Array]:
    """For each channel and prefix, the counts of the digit at `shift` among such keys."""
    counts = {
        (x, prefix): np.zeros(1 << bits, np.int64) for x in prefixes for prefix in prefixes[x]
    }
    for channel, cells in values(list(prefixes)):
        keys = _keys(cells) >> shift
        for prefix in prefixes[channel]:
            digits = keys if shift + bits == 8 * cells.itemsize else keys[keys >> bits == prefix]
            found = np.bincount((digits & (1 << bits) - 1).astype(np.intp))
            counts[channel, prefix][: found.size] += found
    return counts


def _keys(cells: Array) -> Any:
    """Unsigned integers in the order of the values. A negative float has all its bits flipped."""
    keys: Any = cells.view(f"u{cells.itemsize}")
    sign = keys.dtype.type(1 << 8 * cells.itemsize - 1)
    if cells.dtype.kind == "f":
        return np.where(keys & sign, ~keys, keys | sign)
    return keys ^ sign if cells.dtype.kind == "i" else keys


def _value(key: int, dtype: DType) -> float:
    sign = 1 << 8 * dtype.itemsize - 1
    if dtype.kind in "fi":
        key ^= sign if key & sign or dtype.kind == "i" else 2 * sign - 1
    return float(np.array(key, f"u{dtype.itemsize}").view(dtype))
