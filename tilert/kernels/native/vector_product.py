"""The kernel for the product of one row with a matrix, as in a decoding step.

It uses each weight once, so its speed is that of the memory. A core fetches about a fifth more from
several places at once than from one, and so the kernel works on several blocks of channels side by
side. The weights are packed, and the sums taken in the same order, as in `dense.py`.
"""

from dataclasses import dataclass
from itertools import chain

from tilert.dtypes import INT32
from tilert.jit.dots import FMA, Dot
from tilert.jit.ir_builder import IrBuilder
from tilert.jit.values import Number
from tilert.kernels.native.epilogue import EpilogueWriter, WithEpilogue
from tilert.kernels.native.register_tiles import RegisterTile, add_products
from tilert.kernels.native.weights import PackedWeights, Storage
from tilert.kernels.native.zero_points import CellSum, ZeroPoints

MAX_STREAMS = 4
"""The most blocks that are read side by side."""


@dataclass(frozen=True)
class VectorProductKernel(WithEpilogue):
    """Multiplies the one row of each matrix in a batch."""

    rank: int
    tile: RegisterTile
    batch: int
    """How many leading axes have weights of their own."""
    dot: Dot = FMA
    corrections: int = 0
    """How many zero points an integer product allows for. See `zero_points.py`."""
    storage: Storage | None = None
    """The form of the weights, if a product of floats has narrower ones. See `weights.py`."""

    def emit(self, k: IrBuilder) -> None:
        tile, dot, lanes = self.tile, self.dot, self.tile.lanes
        out = k.tensor(self.epilogue.stored_type(dot.sum_type), self.rank)
        x = k.tensor(dot.cells, self.rank)
        packed = PackedWeights(k, tile, self.batch, dot, self.storage)
        zeros = ZeroPoints(k, dot, tile, self.batch, self.corrections) if self.corrections else None
        writer = EpilogueWriter(k, self.epilogue, out)
        registers, blocks = k.isa.registers - 2 - dot.spare_registers, packed.codes.sizes[-3]
        held = tile.vectors * (1 + bool(packed.scales) + bool(packed.zeros))
        streams = max(min(MAX_STREAMS, registers // held), 1)
        results, cell_sum = k.buffer(dot.sum_type, streams * tile.width), k.buffer(INT32, 1)
        # Groups are of about equal size. A spare stream reads the group's last block once more.
        group = k.ceil_div(blocks, k.ceil_div(blocks, streams))

        with k.loops(out.sizes[: self.batch]) as batch, k.loop(blocks, step=group) as first:
            count, row = group.at_most(blocks - first), x.at(batch)
            indices = [[*batch, first + (count - 1).at_most(n)] for n in range(streams)]
            if self.corrections > 1:
                with k.when(first.equals(0)):
                    (total := CellSum(k, dot)).add(row, x.sizes[-1])
                    cell_sum[0] = total.value

            def starts(stream: int) -> list[Number]:
                assert zeros
                zeros.prepare(indices[stream])
                return zeros.starts(cell_sum, 0)

            with tile.sums(k, results, streams, starts if zeros else 0) as sums:
                for channel, vectors in packed.rows(indices):
                    add_products(
                        [*chain(*sums)], dot.load_cells(row + channel, lanes), vectors, dot
                    )
            rows = writer.rows_at([*batch, *[k.lift(0)] * (self.rank - 1 - self.batch)])
            with k.loop(count) as block:
                channel = (first + block) * tile.width
                for masks in tile.masks(k, out.sizes[-1] - channel):
                    writer.for_channels(channel, masks, lanes)(results + block * tile.width, rows)
