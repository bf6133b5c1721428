"""The cost model: how long a tile takes, for a lone node and for a chain alike.

A tile pays for entering its kernels, for its arithmetic, and for the bytes that it moves, at a
price that depends on where they lie. The figures only have to rank one choice against another.
Sizes and counts may be arrays, so that many choices are weighed at once.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilert.ops.base import TensorSpec
from tilert.region import ceil_div

STREAMING_FLOPS_PER_ELEMENT = 18
"""A kernel with at most this many operations for each output element waits for memory more than it
computes. That is the count of a 3x3 depthwise convolution."""
SHORT_ROW_CELLS = 16
"""A row of fewer cells leaves vector lanes idle, and takes as long as one of this many."""
PARTIAL_ROW_BYTES = 256
"""Starting on a separate stretch of memory costs as much as moving this many bytes, since the
CPU's prefetching begins anew."""
CLAIM_SECONDS = 0.15e-6
"""The time to claim a tile and count it, as two shared words pass from one core to another."""
STAGE_SECONDS = 2e-6
"""The time for the end of a stage to reach the other workers."""
JITTER = 0.1
"""Cores do not keep pace, so about this share of a tile's time is lost at the end of a stage."""

# The price of a byte is the seconds that one core takes to move it, by where it lies. Fresh memory
# has never been touched, so the system must first supply its pages.
OWN_CACHE = 1 / 150e9
SHARED_CACHE = 1 / 15e9
MEMORY = 1 / 6e9
FRESH_MEMORY = 1 / 1.2e9
DISK = 1 / 0.3e9

CORES_PER_SHARED_CACHE = 8
"""How many workers are taken to compete for one last-level cache."""
FRESH_BYTES = 64 << 20
"""An arena for tensors of this many bytes is freed after each run, so it is always fresh."""


class Speed(NamedTuple):
    """How fast one core runs one family of kernels."""

    call_seconds: float
    """The time to enter a kernel."""
    streaming_flops: float
    """Operations per second, for the first STREAMING_FLOPS_PER_ELEMENT of each element."""
    dense_flops: float
    """Operations per second for any further ones, which a contraction does in registers."""

    def element_seconds(self, flops: float) -> float:
        streaming = min(flops, STREAMING_FLOPS_PER_ELEMENT)
        return streaming / self.streaming_flops + (flops - streaming) / self.dense_flops


NATIVE = Speed(1e-6, 40e9, 90e9)
NUMPY = Speed(200e-6, 4e9, 70e9)
"""A NumPy call is slow because the tile before it has pushed the interpreter out of the cache."""
CUSTOM = Speed(300e-6, 10e6, 10e6)
"""A guess at a user's function: slow enough to be spread well, and to be called on large tiles."""


class Budget(NamedTuple):
    """How many bytes fit at each level of memory, for one candidate plan."""

    own_cache: int
    shared_cache: int
    tensor: float
    """A stored tensor that is larger than this is expected to go to disk."""
    worker: float
    """What each worker may take for its scratch and its kernels' temporaries."""
    disk_price: float = DISK

    def stored_price(self, nbytes: int) -> float:
        """The price of a byte of a stored tensor. About four such tensors are in use at once."""
        if nbytes > self.tensor:
            return self.disk_price
        if nbytes >= FRESH_BYTES:
            return FRESH_MEMORY
        return MEMORY if 4 * nbytes > self.shared_cache else SHARED_CACHE

    def scratch_price(self, working_set: Any, workers: int) -> Any:
        """The price of a byte of scratch, where one step of a tile touches `working_set` bytes.

        Misses set in gradually as the working set grows, and cost less than those of a stored
        tensor: most rows are read just after they were written, however large the buffers are.
        The shared cache starts to miss early, since stored tensors and other programs use it too.
        """
        own_misses = np.clip(working_set / self.own_cache - 0.5, 0, 1)
        crowding = working_set * min(workers, CORES_PER_SHARED_CACHE) / self.shared_cache
        shared_misses = np.clip(2 * crowding - 0.5, 0, 1.5)
        far = np.clip(np.log2(crowding + 1e-9) - 1, 0, 4)
        return OWN_CACHE + (own_misses + shared_misses) * SHARED_CACHE / 2 + far * MEMORY / 4


def idle_lanes(sizes: Sequence[Any], out: TensorSpec) -> Any:
    """How many times slower each element is in a tile of these sizes, for its short rows."""
    if not out.rank:
        return 1
    return min(SHORT_ROW_CELLS, out.shape[-1]) / np.minimum(
        np.maximum(sizes[-1], 1), SHORT_ROW_CELLS
    )


def traffic_bytes(sizes: Sequence[Any], whole: TensorSpec) -> Any:
    """What it costs, in bytes, to read or write a box of these sizes in a stored tensor.

    A box of 4x8 in a tensor of 16x16 lies in 4 separate stretches, and one of 4x16 in one.
    """
    cells: Any = 1.0
    stretches: Any = 1.0
    is_broken: Any = False
    for size, extent in zip(reversed(sizes), reversed(whole.shape), strict=True):
        cells, stretches = cells * size, stretches * (1 + (size - 1) * is_broken)
        is_broken = is_broken | (size != extent)
    return cells * whole.dtype.itemsize + PARTIAL_ROW_BYTES * stretches * (cells > 0)


def stage_seconds(seconds: Any, tiles: Any, workers: int) -> Any:
    """The time of a stage in which `workers` share `tiles` that take `seconds` each."""
    if workers <= 1:
        return (seconds + CLAIM_SECONDS) * tiles
    return seconds * (ceil_div(tiles, workers) + JITTER) + tiles * CLAIM_SECONDS + STAGE_SECONDS
