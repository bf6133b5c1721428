"""Convolution and matrix products: every output channel sums over all input channels of a group.

Weights are packed as (*batch, channel block, tap and input channel, channels of the block).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilert.dtypes import FLOAT32
from tilert.jit.ir_builder import IrBuilder, Variable
from tilert.jit.values import Number, Pointer
from tilert.kernels.native.register_tiles import RegisterTile
from tilert.kernels.native.window_kernel import PixelWalk, WindowKernel

LINE_CELLS = 16
VECTORS_PER_PREFETCH = 2
"""Of weights. So two register tiles fetch a whole block, and a tile bound by loads fetches none."""


def unroll_for(depth: int) -> int:
    """A divisor of `depth`, so that no loop is needed for the rest."""
    return next(factor for factor in (4, 3, 5, 7, 2, 1) if depth % factor == 0)


class WeightCursor(NamedTuple):
    """Walks down one block of weights, and meanwhile fetches later ones from memory."""

    cursor: Variable[Pointer]
    stride: Number
    ahead: Variable[Pointer]
    pace: Number


def prefetch_pace(k: IrBuilder, tile: RegisterTile, pixels: Number) -> Number:
    """The cells between prefetches, for the next block to arrive while `pixels` use this one."""
    prefetches = max(tile.vectors // VECTORS_PER_PREFETCH, 1)
    return k.ceil_div(k.lift(tile.width * tile.rows), pixels * prefetches).at_most(LINE_CELLS)


def multiply(
    k: IrBuilder,
    sums: Sequence[Sequence[Variable[Number]]],
    pixels: Sequence[Pointer],
    weights: WeightCursor,
    depth: Number,
    unroll: int,
) -> None:
    """Adds each pixel's `depth` channels times their weights to its sums, in order."""
    lanes = sums[0][0].value.lanes
    with k.loop(depth, step=unroll) as channel:
        for offset in range(unroll):
            for _ in range(len(sums[0]) // VECTORS_PER_PREFETCH):
                weights.ahead.value.prefetch(2)
                weights.ahead.value += weights.pace
            row = [(weights.cursor.value + n * lanes).load(lanes) for n in range(len(sums[0]))]
            weights.cursor.value += weights.stride
            for pixel, totals in zip(pixels, sums, strict=True):
                value = (pixel + channel)[offset].splat(lanes)
                for total, weight in zip(totals, row, strict=True):
                    total.value = value.fma(weight, total.value)
                k.pin(totals)


@dataclass(frozen=True)
class DenseKernel(WindowKernel):
    """Its own parameters are the input and the output channels of a group."""

    batch: int
    """How many leading axes have weights of their own."""
    unroll: int

    def emit(self, k: IrBuilder) -> None:
        tile, window = self.tile, self.read_window(k)
        depth, group_channels = k.parameters(2)
        out, x = k.tensor(self.epilogue.dtype, self.rank), k.tensor(FLOAT32, self.rank)
        packed = k.tensor(FLOAT32, self.batch + 3)
        walk = PixelWalk(k, self, window, out, x)
        group_blocks = k.ceil_div(group_channels, tile.width)

        with k.loops(out.sizes[: self.batch]) as batch, walk.chunks(batch) as count:
            pace = prefetch_pace(k, tile, count)
            with k.loop(packed.sizes[-3]) as block:
                group, within = block // group_blocks, block % group_blocks * tile.width
                channel = group * group_channels + within
                channels = (group_channels - within).at_most(out.sizes[-1] - channel)
                ahead = k.variable(packed.at([*batch, block + 1]))
                with tile.groups(k, count) as rows:
                    for is_short in k.branches(rows.is_short):
                        weights = WeightCursor(
                            k.variable(packed.at([*batch, block])), packed.strides[-2], ahead, pace
                        )
                        with tile.sums(k, walk.results, tile.rows - is_short) as sums:
                            with walk.taps(rows, len(sums)) as pixels:
                                pixels = [pixel + group * depth for pixel in pixels]
                                multiply(k, sums, pixels, weights, depth, self.unroll)
                    for masks in tile.masks(k, channels):
                        walk.store(rows, channel, masks)
