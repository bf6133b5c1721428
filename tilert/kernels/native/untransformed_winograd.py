"""The Winograd kernel that transforms its filters as it goes, for deep layers on small images.

Transformed filters are up to four times as large, and such a layer spends longer fetching them than
using them. This kernel fetches the nine taps for a stretch of input channels at a time, and
transforms them itself: down the columns into the first-level cache, and along the rows in
registers. Its register tile is one row of cells, or part of a row, from each of a few blocks, by
one vector of channels. `winograd.py` explains blocks and cells, and its kernel gives the same bits.

Weights are packed as (channel block, input channel and tap, channels of the block). The input
channels must be a whole number of stretches.
"""

from dataclasses import dataclass

from tilert.dtypes import FLOAT32
from tilert.jit.ir_builder import IrBuilder, TensorArgument, Variable
from tilert.jit.isa import LINE_CELLS, Isa
from tilert.jit.values import Number, Pointer
from tilert.kernels.native.register_tiles import RegisterTile
from tilert.kernels.native.winograd import Prefetcher, WinogradBuffers, WinogradKernel
from tilert.kernels.native.winograd_transforms import WINOGRAD_VARIANTS
from tilert.region import ceil_div

BLOCKS = 4
"""The blocks in one register tile. A row of 6 cells makes 24 sums, and half a row 12."""
SPARE_REGISTERS = 4
"""The registers that transform a row of a filter and hold an input, and so hold no sums."""
STRETCH = 32
"""The input channels whose filters are transformed together.

Half transformed, they take at most 36 KiB, which is meant to stay in the first-level cache.
"""
PREFETCHES = 2
"""The prefetches of weights that a register tile issues for each input channel.

With AVX-512 a channel has 9 cache lines of weights. Blocks of 4x4 give at least 6 register tiles to
fetch them, one for each row of cells, so each must fetch 1.5.
"""


def untransformed_tile(isa: Isa, depth: int, channels: int) -> RegisterTile | None:
    """The register tile for this kernel, or None if the kernel does not suit."""
    return None if depth % STRETCH else RegisterTile(BLOCKS, 1, isa.lanes, channels % isa.lanes)


@dataclass(frozen=True)
class UntransformedWinogradKernel(WinogradKernel):
    """A WinogradKernel whose weights are the 3x3 filters, divided but not transformed.

    Its transformed inputs lie in the order of their use, so that one pointer serves a register
    tile: (stretch, row, register tile, cell of the row, block of the register tile, channel of the
    stretch).
    """

    def _input_places(
        self, space: WinogradBuffers, block: Number, channel: Number, row: Number
    ) -> list[Pointer]:
        first = self._tile_inputs(space, channel, row, block // BLOCKS * BLOCKS)
        first += block % BLOCKS * STRETCH + channel % STRETCH
        return [first + cell * BLOCKS * STRETCH for cell in range(self.side + 2)]

    def _tile_inputs(
        self, space: WinogradBuffers, channel: Number, row: Number, block: Number
    ) -> Pointer:
        """The transformed inputs of the register tile that starts at `block`, for one stretch."""
        span = self.side + 2
        blocks_before = (channel // STRETCH * span + row) * space.rows + block
        return space.inputs + blocks_before * (span * STRETCH)

    def _multiply(
        self,
        k: IrBuilder,
        space: WinogradBuffers,
        packed: TensorArgument,
        number: Number,
        count: Number,
        depth: Number,
        lookahead: Prefetcher | None,
    ) -> None:
        span, lanes = self.side + 2, self.tile.lanes
        halfway = k.buffer(FLOAT32, span * STRETCH * 3 * lanes)
        parts = ceil_div(span * BLOCKS, k.isa.registers - SPARE_REGISTERS)
        prefetches = ceil_div(PREFETCHES, parts)
        steps = k.ceil_div(count, BLOCKS) * (span * parts * prefetches)
        pace = k.ceil_div(k.lift(9 * lanes), steps).at_most(LINE_CELLS)
        with k.loop(span**2) as cell, k.loop(space.rows) as block:
            products = space.products + (cell * space.product_plane + block * lanes)
            products.store(k.constant(0, FLOAT32, lanes))
        with k.loop(depth, step=STRETCH) as channel:
            self._transform_columns(k, packed, number, channel, halfway)
            ahead = k.variable(packed.at([number, (channel + STRETCH) * 9]))
            with k.loop(span) as row, k.loop(count, step=BLOCKS) as block:
                first = space.products + (row * span * space.product_plane + block * lanes)
                for part in range(parts):
                    cells = range(part * span // parts, (part + 1) * span // parts)
                    places = [
                        first + space.product_plane * cell + n * lanes
                        for cell in cells
                        for n in range(BLOCKS)
                    ]
                    k.clobber_registers()
                    sums = [k.variable(place.load(lanes)) for place in places]
                    inputs = self._tile_inputs(space, channel, row, block)
                    inputs += cells.start * BLOCKS * STRETCH
                    with k.loop(STRETCH) as step:
                        for _ in range(prefetches):
                            ahead.value.prefetch(2)
                            ahead.value += pace
                        # These prefetches fetch the inputs of the next register tile.
                        for offset in range(0, len(sums), LINE_CELLS):
                            (inputs + ((step + STRETCH) * len(sums) + offset)).prefetch(1)
                        taps = halfway + (row * STRETCH + step) * (3 * lanes)
                        self._add_products(sums, inputs + step, taps, cells)
                    for place, total in zip(places, sums, strict=True):
                        place.store(total.value)

    def _transform_columns(
        self,
        k: IrBuilder,
        packed: TensorArgument,
        number: Number,
        channel: Number,
        halfway: Pointer,
    ) -> None:
        """Transforms a stretch of filters down their columns, into `halfway`.

        The result is laid out as (row, channel of the stretch, tap of the row).
        """
        lanes = self.tile.lanes
        with k.loop(STRETCH) as step:
            for column in range(3):
                taps = [packed.at([number, (channel + step) * 9 + n + column]) for n in (0, 3, 6)]
                results = WINOGRAD_VARIANTS[self.side].taps([tap.load(lanes) for tap in taps])
                for row, result in enumerate(results):
                    (halfway + ((step + row * STRETCH) * 3 + column) * lanes).store(result)

    def _add_products(
        self, sums: list[Variable[Number]], inputs: Pointer, taps: Pointer, cells: range
    ) -> None:
        """Transforms one row of one filter, and adds the products at its `cells` to `sums`."""
        lanes = self.tile.lanes
        weights = WINOGRAD_VARIANTS[self.side].taps(
            [(taps + n * lanes).load(lanes) for n in range(3)]
        )
        for number, total in enumerate(sums):
            value = inputs[number * STRETCH].splat(lanes)
            total.value = value.fma(weights[cells[number // BLOCKS]], total.value)
