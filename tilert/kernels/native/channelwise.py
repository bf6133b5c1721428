"""The general kernel for depthwise convolution and pooling, in which channels do not mix."""

from dataclasses import dataclass

from tilert.dtypes import FLOAT32
from tilert.jit.ir_builder import IrBuilder, Variable
from tilert.jit.values import Number
from tilert.kernels.native.functions import COMBINERS, IDENTITIES
from tilert.kernels.native.window_kernel import PixelWalk, WindowKernel


def add_tap(total: Variable[Number], cell: Number, weight: Number | None, combiner: str) -> None:
    """Adds `cell * weight` to `total`, or without a weight combines the two by `combiner`."""
    if weight:
        total.value = cell.fma(weight, total.value)
    else:
        total.value = COMBINERS[combiner](total.value, cell)


@dataclass(frozen=True)
class ChannelwiseKernel(WindowKernel):
    """Combines the taps of any window, channel by channel, loading each for each output."""

    combiner: str
    """How the taps of a window are combined: "sum" or "max"."""
    weighted: bool
    """Whether it takes weights, packed as (channel block, tap, channels of the block)."""

    def emit(self, k: IrBuilder) -> None:
        tile, lanes, window = self.tile, self.tile.lanes, self.read_window(k)
        out, x = k.tensor(self.epilogue.stored_type(), self.rank), k.tensor(FLOAT32, self.rank)
        packed = k.tensor(FLOAT32, 3) if self.weighted else None
        identity = IDENTITIES[self.combiner]
        walk = PixelWalk(k, self, window, out, x, fill=identity)

        with walk.chunks() as count, tile.groups(k, count) as rows:
            with k.loop(out.sizes[-1], step=tile.width) as channel:
                for masks in tile.masks(k, out.sizes[-1] - channel):
                    weights = k.variable(packed.at([channel // tile.width])) if packed else None
                    with (
                        tile.sums(k, walk.results, tile.rows, identity) as sums,
                        walk.taps(rows.first, tile.rows) as pixels,
                    ):
                        for number, mask in enumerate(masks):
                            cells = [
                                (pixel + channel + number * lanes).load(lanes, mask)
                                for pixel in pixels
                            ]
                            weight = (
                                (weights.value + number * lanes).load(lanes) if weights else None
                            )
                            for cell, totals in zip(cells, sums, strict=True):
                                add_tap(totals[number], cell, weight, self.combiner)
                        if weights and packed:
                            weights.value += packed.strides[-2]
                    walk.store(rows, channel, masks)
