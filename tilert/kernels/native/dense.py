"""The kernel for convolutions and matrix products, which sums over the input channels.

Output channels go in blocks as wide as a register tile. Weights are packed as (*batch, channel
block, tap and input channel, channels of the block), so the kernel reads them in order. The number
of input channels in a group is called its depth.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilert.dtypes import FLOAT32
from tilert.jit.ir_builder import IrBuilder, Variable
from tilert.jit.values import Number, Pointer
from tilert.kernels.native.register_tiles import RegisterTile
from tilert.kernels.native.window_kernel import PixelWalk, WindowKernel
from tilert.sizes import is_free

LINE_CELLS = 16
"""The float32 values in a cache line of 64 bytes."""
VECTORS_PER_PREFETCH = 2
"""The vectors of weights that are loaded for each prefetch of the next block's weights.

At this rate two register tiles fetch a whole block. A register tile that is one vector wide, and so
already limited by its loads, prefetches nothing.
"""


def unroll_for(depth: int) -> int:
    """How many times to unroll a loop over `depth` channels: a divisor, so that none are left."""
    return next(n for n in (4, 3, 5, 7, 2, 1) if not is_free(depth % n) and depth % n == 0)


class WeightCursor(NamedTuple):
    """A kernel's place in one block of weights, and in the next one, which it prefetches."""

    cursor: Variable[Pointer]
    stride: Number
    """The elements between the weights of one input channel and those of the next."""
    ahead: Variable[Pointer]
    """The next address to prefetch."""
    pace: Number
    """The elements by which `ahead` advances after each prefetch."""


def prefetch_pace(k: IrBuilder, tile: RegisterTile, pixels: Number) -> Number:
    """The elements between prefetches that bring in a block while `pixels` pixels use another."""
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
    """Emits the inner loop of a register tile: adds channels times weights to each pixel's sums.

    The `depth` channels are taken in order, so a sum does not depend on the register tile's shape.
    """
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
    """A direct convolution, or a matrix product if it has no window.

    After the window, its parameters are the numbers of input and of output channels in a group.
    """

    batch: int
    """How many leading axes have weights of their own."""
    unroll: int
    """How many input channels one turn of the inner loop takes."""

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
