"""Estimates of time. They only have to rank one choice against another.

Sizes and counts may be arrays, so that many choices are weighed at once.
"""

from typing import Any, NamedTuple

import numpy as np


class Speed(NamedTuple):
    """Of one core, with one set of kernels."""

    call_seconds: float
    """To enter a kernel."""
    streaming_flops: float
    """Per second, for the few operations of each element that are bound by loads and stores."""
    dense_flops: float
    """Per second, for the rest: a contraction, which works from registers."""

    def element_seconds(self, flops: float) -> float:
        streaming = min(flops, STREAMING_FLOPS_PER_ELEMENT)
        return streaming / self.streaming_flops + (flops - streaming) / self.dense_flops


NATIVE = Speed(1e-6, 40e9, 90e9)
NUMPY = Speed(200e-6, 4e9, 70e9)
"""A call is slow because the tile before it has pushed the interpreter out of the cache."""
CUSTOM = Speed(300e-6, 10e6, 10e6)
"""A guess at a user's function: slow enough to be spread well, and to be called on large tiles."""

STREAMING_FLOPS_PER_ELEMENT = 18
"""Those of a 3x3 depthwise convolution."""
CLAIM_SECONDS = 0.15e-6
"""The claim word and the count each pass from core to core, one tile at a time."""
STAGE_SECONDS = 2e-6
"""For the news that a stage has ended to reach the other workers."""
JITTER = 0.1
"""Cores do not keep pace, so about this share of a tile's time is lost at the end of a stage."""

# Seconds for one core to move a byte, by where the byte lies.
OWN_CACHE = 1 / 150e9
SHARED_CACHE = 1 / 15e9
MEMORY = 1 / 6e9
FRESH_MEMORY = 1 / 1.2e9
DISK = 1 / 0.3e9

CORES_PER_SHARED_CACHE = 8
FRESH_BYTES = 64 << 20
"""An arena for tensors this large is too much to keep, so each run pays for touching it first."""
PARTIAL_ROW_BYTES = 256
"""What it costs, in bytes moved, to start on a row that is cut short: prefetching begins anew."""


class Budget(NamedTuple):
    """The bytes that fit at each level."""

    own_cache: int
    shared_cache: int
    tensor: float
    """A stored tensor that is larger than this is expected to go to disk."""
    worker: float
    """For a worker's scratch and temporaries."""

    def stored_price(self, nbytes: int) -> float:
        """Seconds for each byte of a stored tensor. A few of those are in use at once."""
        if nbytes > self.tensor:
            return DISK
        if nbytes >= FRESH_BYTES:
            return FRESH_MEMORY
        return MEMORY if 4 * nbytes > self.shared_cache else SHARED_CACHE

    def scratch_price(self, working_set: Any, workers: int) -> Any:
        """Seconds for each byte of scratch.

        Misses set in gradually as the working set grows, and cost less than those of a stored
        tensor: most rows are read just after they were written, however large the buffers are.
        """
        own_misses = np.clip(working_set / self.own_cache - 0.5, 0, 1)
        crowding = working_set * min(workers, CORES_PER_SHARED_CACHE) / self.shared_cache
        shared_misses, far = (
            np.clip(crowding - 0.5, 0, 1),
            np.clip(np.log2(crowding + 1e-9) - 1, 0, 4),
        )
        return OWN_CACHE + (own_misses + shared_misses / 2) * SHARED_CACHE / 2 + far * MEMORY / 4


def stage_seconds(seconds: Any, tiles: Any, workers: int) -> Any:
    """For `tiles` that take `seconds` each."""
    if workers <= 1:
        return (seconds + CLAIM_SECONDS) * tiles
    return seconds * (-(-tiles // workers) + JITTER) + tiles * CLAIM_SECONDS + STAGE_SECONDS
