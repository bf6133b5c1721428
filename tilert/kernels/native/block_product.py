"""The kernel that rounds its input to 8 bits in blocks, and multiplies it by weights in blocks.

The input is rounded as `RoundBlocks` defines. Within a run of up to 32 terms, both factors have one
scale, so the run's sum is an exact integer. It is scaled and added to a float32 total:

    total += (sum(x * w) - zero point * sum(x)) * (input's scale * weights' scale)

Weights lie as `weights.py` says, with as many bytes side by side as the instruction has terms. With
4 terms and 2 weights to a byte, the low halves of 4 bytes are rows 0, 2, 4 and 6, so the rounded
input is stored in the order 0 2 4 6 1 3 5 7.
"""

from dataclasses import dataclass
from functools import reduce

from tilert.dtypes import FLOAT32, INT16, INT32, UINT8
from tilert.jit.dots import Dot
from tilert.jit.ir_builder import IrBuilder, Variable
from tilert.jit.values import Number, Pointer
from tilert.kernels.native.functions import maximum
from tilert.kernels.native.reductions import reduce_lanes
from tilert.kernels.native.register_tiles import add_products
from tilert.kernels.native.weights import PackedWeights, Storage, fetch_ahead
from tilert.kernels.native.window_kernel import PixelWalk, WindowKernel

BLOCKS = (16, 32, 64, 128, 256)
"""The lengths that a block may have."""
MAX_RUN = 32
"""With 4-bit weights, this many terms still fit in the two int16 sums that `pmaddubsw` gives."""
UNROLL = 4
"""The instructions for each sum in one turn of the inner loop. They use up whole bytes."""
HIGHEST_STEP = 127
SMALLEST_PEAK = 2.0**-120
"""A block whose cells are all smaller is rounded to 0, since 127 over its peak could overflow."""


def row_bytes(depth: int, block: int, dot: Dot) -> int:
    """The workspace for a rounded row: its cells, and then a scale and a sum for each run."""
    return depth * dot.cells.itemsize + 8 * (depth // min(block, MAX_RUN))


@dataclass(frozen=True)
class BlockProductKernel(WindowKernel):
    """It has no window. Its one further parameter is the `row_bytes`."""

    dot: Dot
    storage: Storage
    block: int

    @property
    def run(self) -> int:
        return min(self.block, MAX_RUN)

    def emit(self, k: IrBuilder) -> None:
        tile, window, (pitch,) = self.tile, self.read_window(k), k.parameters(1)
        out, x = k.tensor(self.epilogue.stored_type(), self.rank), k.tensor(FLOAT32, self.rank)
        weights = PackedWeights(k, tile, 0, self.dot, self.storage)
        walk, depth = PixelWalk(k, self, window, out, x), x.sizes[-1]
        rounded = walk.addresses.end.of(UINT8)

        with walk.chunks() as count:
            with k.loop(count) as pixel, walk.taps(pixel, 1) as (source,):
                self._round(k, source, depth, (rounded + pixel * pitch).of(self.dot.cells))
            with k.loop(weights.codes.sizes[0]) as block, tile.groups(k, count) as group:
                for is_short in k.branches(group.is_short) if tile.rows > 1 else [False]:
                    pixels = (
                        (count - 1).at_most(group.first + n) for n in range(tile.rows - is_short)
                    )
                    rows = [(rounded + pixel * pitch).of(self.dot.cells) for pixel in pixels]
                    self._multiply(k, rows, depth, weights, block, walk.results)
                for masks in tile.masks(k, out.sizes[-1] - block * tile.width):
                    walk.store(group, block * tile.width, masks)

    def _round(self, k: IrBuilder, source: Pointer, depth: Number, target: Pointer) -> None:
        lanes, fields, terms = BLOCKS[0], self.storage.fields, self.dot.terms
        spans = range(0, lanes, fields * terms)
        order = [
            n + term * fields + f for n in spans for f in range(fields) for term in range(terms)
        ]
        facts = (target + depth).of(FLOAT32)
        with k.loop(depth, step=self.block) as first:
            cells = [(source + first + n).load(lanes) for n in range(0, self.block, lanes)]
            peak = reduce_lanes(reduce(maximum, (x.intrinsic("fabs") for x in cells)), "max")
            factor = (peak < SMALLEST_PEAK).choose(peak.like(0), HIGHEST_STEP / peak)
            scale = peak / HIGHEST_STEP + peak * 0  # NaN, if a cell is infinite
            steps = [(x * factor).intrinsic("rint").to(INT32) for x in cells]
            for number, vector in enumerate(steps):
                (target + first + number * lanes).store(vector.to(target.dtype).shuffled(order))
            for start in range(0, len(steps), per_run := self.run // lanes):
                total = reduce_lanes(reduce(Number.__add__, steps[start : start + per_run]), "sum")
                pair = facts + (first + start * lanes) // self.run * 2
                pair[0], pair[1] = scale, -total.to(FLOAT32)

    def _multiply(
        self,
        k: IrBuilder,
        rows: list[Pointer],
        depth: Number,
        weights: PackedWeights,
        block: Number,
        results: Pointer,
    ) -> None:
        """Emits the totals of one register tile, and stores them in `results`."""
        tile = self.tile
        codes, run_bytes = weights.codes.at([block]), tile.width * self.run // self.storage.fields
        with tile.sums(k, results, len(rows)) as totals, k.loop(depth // self.run) as run:
            fetch_ahead(source := codes + run * run_bytes, run_bytes)
            sums = self._run_sums(k, [row + run * self.run for row in rows], source)
            index = [block, run // (self.block // self.run)]
            assert weights.scales
            fetch_ahead(weights.scales.at(index), tile.width)
            for number in range(tile.vectors):
                scale = weights.parameters(weights.scales, index)[number]
                zeros = weights.parameters(weights.zeros, index)
                for row, row_sums, row_totals in zip(rows, sums, totals, strict=True):
                    facts = (row + depth).of(FLOAT32) + run * 2
                    steps = self.dot.widened(row_sums[number].value).to(FLOAT32)
                    steps = zeros[number].fma(facts[1], steps) if zeros else steps
                    total = row_totals[number]
                    total.value = steps.fma(scale * facts[0], total.value)

    def _run_sums(
        self, k: IrBuilder, rows: list[Pointer], codes: Pointer
    ) -> list[list[Variable[Number]]]:
        tile, dot, storage, lanes = self.tile, self.dot, self.storage, self.tile.lanes
        is_short = dot.instruction == "pmaddubsw"
        zero = k.constant(0, INT16, 2 * lanes) if is_short else k.constant(0, INT32, lanes)
        sums = [[k.variable(zero) for _ in range(tile.vectors)] for _ in rows]
        with k.loop(self.run, step=UNROLL * dot.terms) as start:
            for number in range(UNROLL):
                step, field = divmod(number, storage.fields)
                first = codes + (start // storage.fields + step * dot.terms) * tile.width
                sources = (first + n * lanes * dot.terms for n in range(tile.vectors))
                vectors = [storage.field(dot.load_weights(x, lanes), field) for x in sources]
                for row, partial_sums in zip(rows, sums, strict=True):
                    cells = dot.load_cells(row + start + number * dot.terms, lanes)
                    add_products(partial_sums, cells, vectors, dot)
                    if len(rows) > 1:
                        k.pin(partial_sums)
        return sums
