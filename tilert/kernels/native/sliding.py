"""Depthwise convolution and pooling with a narrow window, whose neighbours share their loads.

A register tile is a run of pixels in one row, one vector of channels deep. Each cell under it is
loaded once, and goes into every output whose window holds it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tilert.dtypes import FLOAT32
from tilert.jit.ir_builder import IrBuilder, TensorArgument
from tilert.jit.isa import Isa
from tilert.jit.values import Mask, Number
from tilert.kernels.native.addresses import Addresses
from tilert.kernels.native.channelwise import ChannelwiseKernel, gather_into
from tilert.kernels.native.epilogue import Stores
from tilert.kernels.native.functions import IDENTITIES
from tilert.kernels.native.register_tiles import RegisterTile
from tilert.kernels.window import Slide
from tilert.region import round_up

MAX_SIZE = 7
RUNS = (14, 8, 7)
"""Enough sums to keep the multipliers busy. Sevens suit the sides of classifiers' maps."""
CLASHING_CHANNELS = 512
"""Pixels this far apart share two cache sets, and a run's half-used lines evict each other."""
LIGHT_STEPS = 3
"""An epilogue this short is written out for each pixel of a run, rather than looped over."""
CHUNK_RUNS = 16
"""The runs that share a table of addresses."""


def sliding_tile(isa: Isa, row: Slide, width: int, channels: int) -> RegisterTile | None:
    """For an output `width` pixels wide; None if this kernel does not suit."""
    if row.dilation > 1 or not row.stride <= row.size <= MAX_SIZE or width < min(RUNS):
        return None
    if channels % CLASHING_CHANNELS == 0:
        return None
    runs = [run for run in RUNS if run + row.size < isa.registers]
    return RegisterTile(
        min(runs, key=lambda run: round_up(width, run)), 1, isa.lanes, channels % isa.lanes
    )


@dataclass(frozen=True)
class SlidingKernel(ChannelwiseKernel):
    """Its chunk is the input cells under CHUNK_RUNS runs."""

    size: int
    stride: int
    """Of the window, along its last axis."""

    def emit(self, k: IrBuilder) -> None:
        tile, (chunk, (*outer, row)) = self.tile, self.read_window(k)
        out, x = k.tensor(self.epilogue.dtype, self.rank), k.tensor(FLOAT32, self.rank)
        packed = k.tensor(FLOAT32, 3) if self.weighted else None
        stores, window = Stores(k, self.epilogue, out), [*outer, row._replace(size=k.lift(1))]
        addresses = Addresses(k, chunk, window, x, stores.moving[:1], IDENTITIES[self.combiner])
        results, width = k.buffer(FLOAT32, tile.rows * tile.lanes), out.sizes[-2]

        with k.loops(out.sizes[:-2]) as index, k.loop(width, step=CHUNK_RUNS * tile.rows) as first:
            count = (width - first).at_most(CHUNK_RUNS * tile.rows)
            cells = (k.ceil_div(count, tile.rows) * tile.rows - 1) * self.stride + self.size
            addresses.build_cells([*index, first], cells)
            with k.loop(count, step=tile.rows) as pixel:
                starts = [s.row(tensor, [*index, first + pixel]) for s, tensor in stores.moving]
                with k.loop(out.sizes[-1], step=tile.lanes) as channel:
                    for (mask,) in tile.masks(k, out.sizes[-1] - channel):
                        sums = self._sums(k, addresses, packed, pixel, channel, mask)
                        write = stores.writer(channel, [mask], tile.lanes)
                        for place, total in enumerate(sums):
                            (results + place * tile.lanes).store(total)
                        for number in self._pixels(k, count - pixel):
                            steps = (tensor.strides[-2] * number for _, tensor in stores.moving)
                            rows = [start + step for start, step in zip(starts, steps, strict=True)]
                            write(results + number * tile.lanes, rows)

    def _sums(
        self,
        k: IrBuilder,
        addresses: Addresses,
        packed: TensorArgument | None,
        pixel: Number,
        channel: Number,
        mask: Mask,
    ) -> list[Number]:
        run, lanes = self.tile.rows, self.tile.lanes
        sums = [
            k.variable(k.constant(IDENTITIES[self.combiner], FLOAT32, lanes)) for _ in range(run)
        ]
        with k.loop(addresses.taps) as tap:
            entries = addresses.tap_row(pixel * self.stride) + tap * addresses.pitch
            weights = [
                packed and packed.at([channel // lanes, tap * self.size + n]).load(lanes)
                for n in range(self.size)
            ]
            for column in range((run - 1) * self.stride + self.size):
                cell = (entries.follow(column, FLOAT32) + channel).load(lanes, mask)
                for number, total in enumerate(sums):
                    if 0 <= (offset := column - number * self.stride) < self.size:
                        gather_into(total, cell, weights[offset], self.combiner)
        return [total.value for total in sums]

    def _pixels(self, k: IrBuilder, left: Number) -> Iterator[Number | int]:
        is_light = len(self.epilogue.program) <= LIGHT_STEPS
        for whole in k.branches(left >= self.tile.rows) if is_light else [False]:
            if whole:
                yield from range(self.tile.rows)
            else:
                with k.loop(left.at_most(self.tile.rows)) as number:
                    yield number
