"""Counts the values that did not fit in an image, while its chunks are written.

The graph gives each value as a wider integer: its distance from the lowest of its type, with a flag
above that. In uint8, 7.2 gives 7, 300 gives 255 + 256, and NaN 512. So the floats never exist
whole.
"""

from typing import Any

import numpy as np

from tilert.dtypes import INT32, DType
from tilert.region import Array
from tilert.storage.boxes import Box
from tilert.storage.chunked import chunks_of, is_portable

CLIPPED, NAN = 1, 2


def flagged_type(dtype: DType) -> DType | None:
    """The type that holds an integer with its flags, or None if that is too wide for them."""
    return {1: np.dtype(np.uint16), 2: INT32}.get(dtype.itemsize)


class Unflagging:
    """A chunked array that takes flagged values, and passes the bare ones on to `array`."""

    def __init__(self, array: Any, tally: Any) -> None:
        """`tally` gets the counts of both flags under the corner of each box that has any."""
        self._array, self._tally = array, tally
        self.shape, self.dtype = array.shape, flagged_type(array.dtype)
        self.chunks, self.is_portable = chunks_of(array), is_portable(array)

    def __setitem__(self, box: Box, codes: Array) -> None:
        dtype = self._array.dtype
        if (flags := codes >> 8 * dtype.itemsize).any():
            counts = [np.count_nonzero(flags == flag) for flag in (CLIPPED, NAN)]
            self._tally[tuple(cut.start for cut in box)] = np.array(counts)
        self._array[box] = (codes - abs(np.iinfo(dtype).min)).astype(dtype)
