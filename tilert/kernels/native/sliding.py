"""The kernel for depthwise convolution and pooling with a narrow window.

Its register tile is a run of neighbouring pixels in one row, by one vector of channels. Each input
pixel under the run is loaded once, and goes into every output whose window holds it. With a window
3 wide and a stride of 1, a run of 8 outputs takes 10 loads for each row of the window, where
`ChannelwiseKernel` takes 24.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tilert.dtypes import FLOAT32
from tilert.jit.ir_builder import IrBuilder, TensorArgument
from tilert.jit.isa import Isa
from tilert.jit.values import Mask, Number
from tilert.kernels.native.addresses import AddressTable
from tilert.kernels.native.channelwise import ChannelwiseKernel, add_tap
from tilert.kernels.native.epilogue import EpilogueWriter
from tilert.kernels.native.functions import IDENTITIES
from tilert.kernels.native.register_tiles import RegisterTile
from tilert.kernels.window import Slide
from tilert.region import round_up

MAX_WIDTH = 7
"""The most taps in a row of the window. Each of their weights takes a register."""
RUN_PIXELS = (14, 8, 7)
"""The lengths that a run may have, all with enough sums to keep the multipliers busy.

Multiples of 7 divide the sides of the usual classifiers' feature maps.
"""
CLASHING_CHANNELS = 512
"""The kernel is not used if the number of channels is a multiple of this.

Pixels are then a multiple of 2 KiB apart, so a run falls into two sets of the first-level cache,
and its half-used lines evict each other.
"""
MAX_UNROLLED_EPILOGUE = 3
"""An epilogue of at most this many instructions is repeated for each pixel, not put in a loop."""
CHUNK_RUNS = 16
"""How many runs share one table of addresses, and so the cost of filling it."""


def sliding_tile(isa: Isa, row: Slide, width: int, channels: int) -> RegisterTile | None:
    """The register tile for an output `width` pixels wide, or None if this kernel does not suit."""
    if row.dilation > 1 or not row.stride <= row.size <= MAX_WIDTH or width < min(RUN_PIXELS):
        return None
    if channels % CLASHING_CHANNELS == 0:
        return None
    runs = [run for run in RUN_PIXELS if run + row.size < isa.registers]
    run = min(runs, key=lambda run: round_up(width, run))
    return RegisterTile(run, 1, isa.lanes, channels % isa.lanes)


@dataclass(frozen=True)
class SlidingKernel(ChannelwiseKernel):
    """A ChannelwiseKernel in which neighbouring outputs share their loads.

    Its table of addresses has a row for each row of the window, and a column for each input pixel
    under CHUNK_RUNS runs.
    """

    size: int
    """The taps along the window's last axis."""
    stride: int
    """The stride along the window's last axis."""

    def emit(self, k: IrBuilder) -> None:
        tile, (chunk, (*outer, row)) = self.tile, self.read_window(k)
        out, x = k.tensor(self.epilogue.stored_type(), self.rank), k.tensor(FLOAT32, self.rank)
        packed = k.tensor(FLOAT32, 3) if self.weighted else None
        writer, identity = EpilogueWriter(k, self.epilogue, out), IDENTITIES[self.combiner]
        window = [*outer, row._replace(size=k.lift(1))]
        addresses = AddressTable(k, chunk, window, x, writer.row_tensors[:1], identity)
        results, width = k.buffer(FLOAT32, tile.rows * tile.lanes), out.sizes[-2]

        with k.loops(out.sizes[:-2]) as index, k.loop(width, step=CHUNK_RUNS * tile.rows) as first:
            count = (width - first).at_most(CHUNK_RUNS * tile.rows)
            cells = (k.ceil_div(count, tile.rows) * tile.rows - 1) * self.stride + self.size
            addresses.build_cells([*index, first], cells)
            with k.loop(count, step=tile.rows) as pixel:
                starts = [s.row(t, [*index, first + pixel]) for s, t in writer.row_tensors]
                with k.loop(out.sizes[-1], step=tile.lanes) as channel:
                    for (mask,) in tile.masks(k, out.sizes[-1] - channel):
                        sums = self._sums(k, addresses, packed, pixel, channel, mask)
                        write = writer.for_channels(channel, [mask], tile.lanes)
                        for place, total in enumerate(sums):
                            (results + place * tile.lanes).store(total)
                        for number in self._pixels(k, count - pixel):
                            steps = (t.strides[-2] * number for _, t in writer.row_tensors)
                            rows = [start + step for start, step in zip(starts, steps, strict=True)]
                            write(results + number * tile.lanes, rows)

    def _sums(
        self,
        k: IrBuilder,
        addresses: AddressTable,
        packed: TensorArgument | None,
        pixel: Number,
        channel: Number,
        mask: Mask,
    ) -> list[Number]:
        """Emits the sums of the run that starts at `pixel`, for one vector of channels."""
        run, lanes = self.tile.rows, self.tile.lanes
        identity = k.constant(IDENTITIES[self.combiner], FLOAT32, lanes)
        sums = [k.variable(identity) for _ in range(run)]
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
                        add_tap(total, cell, weights[offset], self.combiner)
        return [total.value for total in sums]

    def _pixels(self, k: IrBuilder, left: Number) -> Iterator[Number | int]:
        """Emits its body for each pixel of a run, of which only `left` may be in the tile."""
        is_light = len(self.epilogue.program) <= MAX_UNROLLED_EPILOGUE
        for whole in k.branches(left >= self.tile.rows) if is_light else [False]:
            if whole:
                yield from range(self.tile.rows)
            else:
                with k.loop(left.at_most(self.tile.rows)) as number:
                    yield number
