"""Estimates of time. They only have to rank one cut against another."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from tilert.ops.base import TensorSpec


class Speed(NamedTuple):
    """Of one core, with one set of kernels."""

    tile_seconds: float
    """To claim a tile and enter its kernel."""
    streaming_flops: float
    """Per second, for the few operations of each element that are bound by loads and stores."""
    dense_flops: float
    """Per second, for the rest: a contraction, which works from registers."""


NATIVE = Speed(1e-6, 40e9, 90e9)
NUMPY = Speed(30e-6, 4e9, 70e9)

STREAMING_FLOPS_PER_ELEMENT = 18
"""Those of a 3x3 depthwise convolution."""
BYTES_PER_SECOND = 30e9
"""Between a core and the shared cache or memory."""
CLAIM_SECONDS = 0.15e-6
"""The claim word and the count each pass from core to core, one tile at a time."""
JITTER = 0.15
"""Cores do not keep pace, so about this share of a tile's time is lost at the end of a stage."""


def tile_seconds(speed: Speed, flops: float, tiles: Sequence[TensorSpec]) -> float:
    """`flops` are per element of the output, whose tile comes first."""
    streaming = min(flops, STREAMING_FLOPS_PER_ELEMENT)
    arithmetic = streaming / speed.streaming_flops + (flops - streaming) / speed.dense_flops
    moved = sum([tile.nbytes for tile in tiles])
    return speed.tile_seconds + tiles[0].size * arithmetic + moved / BYTES_PER_SECOND


def stage_seconds(seconds: float, tiles: int, workers: int) -> float:
    """For `tiles` that take `seconds` each."""
    return (
        seconds * (ceil(tiles / workers) + (JITTER if workers > 1 else 0)) + tiles * CLAIM_SECONDS
    )
