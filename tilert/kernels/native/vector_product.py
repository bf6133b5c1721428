"""The kernel for the product of one row with a matrix, as in a decoding step.

It uses each weight once, so its speed is that of the memory. A core fetches about a fifth more from
several places at once than from one, and so the kernel works on several blocks of channels side by
side. The weights are packed, and the sums taken in the same order, as in `dense.py`.
"""

from dataclasses import dataclass

from tilert.dtypes import FLOAT32
from tilert.jit.ir_builder import IrBuilder
from tilert.kernels.native.dense import LINE_CELLS
from tilert.kernels.native.epilogue import EpilogueWriter, WithEpilogue
from tilert.kernels.native.register_tiles import RegisterTile

MAX_STREAMS = 4
"""The most blocks that are read side by side."""
PREFETCH_CELLS = 256
"""How far ahead each block is fetched into the first-level cache."""


@dataclass(frozen=True)
class VectorProductKernel(WithEpilogue):
    """Multiplies the one row of each matrix in a batch."""

    rank: int
    tile: RegisterTile
    batch: int
    """How many leading axes have weights of their own."""

    def emit(self, k: IrBuilder) -> None:
        tile, lanes = self.tile, self.tile.lanes
        out, x = k.tensor(self.epilogue.dtype, self.rank), k.tensor(FLOAT32, self.rank)
        packed = k.tensor(FLOAT32, self.batch + 3)
        writer = EpilogueWriter(k, self.epilogue, out)
        streams, blocks = min(MAX_STREAMS, (k.isa.registers - 2) // tile.vectors), packed.sizes[-3]
        results = k.buffer(FLOAT32, streams * tile.width)
        # Groups are of about equal size. A spare stream reads the group's last block once more.
        group = k.ceil_div(blocks, k.ceil_div(blocks, streams))

        with k.loops(out.sizes[: self.batch]) as batch, k.loop(blocks, step=group) as first:
            count, row = group.at_most(blocks - first), x.at(batch)
            starts = [packed.at([*batch, first + (count - 1).at_most(n)]) for n in range(streams)]
            with tile.sums(k, results, streams) as sums, k.loop(x.sizes[-1]) as channel:
                value, offset = row[channel].splat(lanes), channel * packed.strides[-2]
                for start, totals in zip(starts, sums, strict=True):
                    for cell in range(0, tile.width, LINE_CELLS):
                        (start + offset + (PREFETCH_CELLS + cell)).prefetch()
                    for number, total in enumerate(totals):
                        weights = (start + offset + number * lanes).load(lanes)
                        total.value = value.fma(weights, total.value)
            rows = writer.rows_at([*batch, *[k.lift(0)] * (self.rank - 1 - self.batch)])
            with k.loop(count) as block:
                channel = (first + block) * tile.width
                for masks in tile.masks(k, out.sizes[-1] - channel):
                    writer.for_channels(channel, masks, lanes)(results + block * tile.width, rows)
