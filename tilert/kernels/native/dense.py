"""The kernel for convolutions and matrix products, which sums over the input channels.

Output channels go in blocks as wide as a register tile. Weights are packed as (*batch, channel
block, tap and input channel, channels of the block), so the kernel reads them in order. The number
of input channels in a group is called its depth. An integer instruction takes several input
channels in one step, so a row of its packed weights holds that many for each output channel in
turn.

Weights that are stored narrower than float32 are widened a block at a time, into a panel in the
workspace, which all the pixels of a chunk then use.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tilert.dtypes import FLOAT32, INT32, UINT8
from tilert.jit.dots import FMA, Dot
from tilert.jit.ir_builder import IrBuilder, Variable
from tilert.jit.isa import LINE_BYTES, LINE_CELLS
from tilert.jit.values import Number, Pointer
from tilert.kernels.native.register_tiles import RegisterTile, add_products
from tilert.kernels.native.weights import PackedWeights, Storage
from tilert.kernels.native.window_kernel import PixelWalk, WindowKernel
from tilert.kernels.native.zero_points import CellSum, ZeroPoints
from tilert.region import ceil_div
from tilert.sizes import is_free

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
    """The next address to prefetch, as a pointer to float32 whatever the weights' type."""
    pace: Number
    """The elements by which `ahead` advances after each prefetch."""


def prefetch_pace(k: IrBuilder, tile: RegisterTile, pixels: Number, bits: int = 32) -> Number:
    """The elements between prefetches that bring in a block while `pixels` pixels use another.

    One step of the inner loop reads `bits` of weights for each output channel.
    """
    prefetches = max(tile.vectors // VECTORS_PER_PREFETCH, 1)
    cells = k.lift(ceil_div(tile.width * tile.rows * bits, 32))
    return k.ceil_div(cells, pixels * prefetches).at_most(LINE_CELLS)


def multiply(
    k: IrBuilder,
    sums: Sequence[Sequence[Variable[Number]]],
    pixels: Sequence[Pointer],
    weights: WeightCursor,
    depth: Number,
    unroll: int,
    dot: Dot = FMA,
) -> None:
    """Emits the inner loop of a register tile: adds channels times weights to each pixel's sums.

    The `depth` channels are taken in order, so a sum does not depend on the register tile's shape.
    """
    lanes, vectors = sums[0][0].value.lanes, len(sums[0])
    with k.loop(depth, step=unroll * dot.terms) as channel:
        for offset in range(0, unroll * dot.terms, dot.terms):
            for _ in range(vectors // VECTORS_PER_PREFETCH):
                weights.ahead.value.prefetch(2)
                k.advance(weights.ahead, weights.pace)
            sources = (weights.cursor.value + n * lanes * dot.terms for n in range(vectors))
            row = [dot.load_weights(source, lanes) for source in sources]
            k.advance(weights.cursor, weights.stride)
            for pixel, totals in zip(pixels, sums, strict=True):
                add_products(totals, dot.load_cells(pixel + channel + offset, lanes), row, dot)
                k.pin(totals)


@dataclass(frozen=True)
class DenseKernel(WindowKernel):
    """A direct convolution, or a matrix product if it has no window.

    After the window, its parameters are the numbers of input and of output channels in a group.
    """

    batch: int
    """How many leading axes have weights of their own."""
    unroll: int
    """How many steps one turn of the inner loop takes."""
    dot: Dot = FMA
    corrections: int = 0
    """How many zero points an integer product allows for. See `zero_points.py`."""
    storage: Storage | None = None
    """The form of the weights, if a product of floats has narrower ones. See `weights.py`."""

    def emit(self, k: IrBuilder) -> None:
        tile, dot, window = self.tile, self.dot, self.read_window(k)
        depth, group_channels = k.parameters(2)
        out = k.tensor(self.epilogue.stored_type(dot.sum_type), self.rank)
        x = k.tensor(dot.cells, self.rank)
        packed = PackedWeights(k, tile, self.batch, dot, self.storage)
        zeros = ZeroPoints(k, dot, tile, self.batch, self.corrections) if self.corrections else None
        walk = PixelWalk(k, self, window, out, x, zeros.of_input if zeros else 0, dot.sum_type)
        group_blocks = k.ceil_div(group_channels, tile.width)
        cell_sums, panel = walk.addresses.end.of(INT32), walk.addresses.end.of(UINT8)
        panel = (panel + (-panel.address() & (LINE_BYTES - 1))).of(FLOAT32)
        bits = 8 * dot.terms * packed.codes.data.dtype.itemsize
        bits //= self.storage.fields if self.storage else 1

        with k.loops(out.sizes[: self.batch]) as batch, walk.chunks(batch) as count:
            pace = prefetch_pace(k, tile, count, bits)
            with k.loop(packed.codes.sizes[-3]) as block:
                group, within = block // group_blocks, block % group_blocks * tile.width
                channel = group * group_channels + within
                channels = (group_channels - within).at_most(out.sizes[-1] - channel)
                if self.corrections > 1:
                    with k.when(within.equals(0)), k.loop(count) as pixel:
                        total = CellSum(k, dot)
                        with walk.taps(pixel, 1) as (cells,):
                            total.add(cells + group * depth, depth)
                        cell_sums[pixel] = total.value
                if zeros:
                    zeros.prepare([*batch, block])
                first_row = panel if self.storage else packed.codes.at([*batch, block])
                for row, vectors in packed.rows([[*batch, block]]) if self.storage else ():
                    for number, vector in enumerate(vectors):
                        (panel + (row * tile.width + number * tile.lanes)).store(vector)
                ahead = k.variable(packed.codes.at([*batch, block + 1]).of(FLOAT32))
                stride = (
                    k.lift(tile.width * dot.terms) if self.storage else packed.codes.strides[-2]
                )
                with tile.groups(k, count) as rows:
                    walk.prefetch(rows, channel)
                    starts = partial(zeros.starts, cell_sums + rows.first) if zeros else 0
                    for is_short in k.branches(rows.is_short):
                        weights = WeightCursor(k.variable(first_row), stride, ahead, pace)
                        with tile.sums(k, walk.results, tile.rows - is_short, starts) as sums:
                            with walk.taps(rows.first, len(sums)) as pixels:
                                pixels = [pixel + group * depth for pixel in pixels]
                                multiply(k, sums, pixels, weights, depth, self.unroll, dot)
                    for masks in tile.masks(k, channels):
                        walk.store(rows, channel, masks)
