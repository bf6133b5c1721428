"""The operator for 3x3 convolution by Winograd's method, and the choice of when to use it.

`kernels/native/winograd.py` explains the method, and its blocks, cells and batches.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from tilert.jit.isa import AVX512, LINE_CELLS, Isa
from tilert.jit.kernel import Launch
from tilert.kernels.array_numbers import ArrayNumber, cells_of
from tilert.kernels.native import winograd
from tilert.kernels.native.dense import unroll_for
from tilert.kernels.native.register_tiles import RegisterTile
from tilert.kernels.native.untransformed_winograd import (
    UntransformedWinogradKernel,
    untransformed_tile,
)
from tilert.kernels.native.winograd_transforms import WINOGRAD_VARIANTS
from tilert.kernels.window import Window
from tilert.ops.base import WHOLE, Op, TensorSpec, replace_at
from tilert.ops.footprint import Footprint
from tilert.ops.packed import THIN_DEPTH, PackedWindowOp
from tilert.ops.windowed import window_reaches
from tilert.region import Shape, Tile, ceil_div, round_up
from tilert.sizes import is_free, nominal

MIN_BATCH = 18
"""The fewest blocks that share one pass over the weights, even if they exceed BATCH_BYTES."""
BATCH_BYTES = 160 << 10
"""The bytes that a batch's transformed inputs and products should fit in, to stay in cache."""
TRANSFORM_FLOPS = 11
"""The time to transform one channel of one cell, in operations of a matrix product."""
FLOPS_PER_WEIGHT_BYTE = 6
"""The operations that could be done in the time lost waiting for one byte of weights."""
FAR_BYTES = 2 << 20
"""An output of this many bytes does not fit in a core's own cache, so its pixels are prefetched."""
MIN_PREFETCH_PRODUCTS = 32 * 32
"""The fewest products for one cell of one block that make prefetching pixels worth while.

With fewer, a register tile is finished too soon to hide the fetch.
"""
MAX_PARTS = 5
"""The most parts of an input, each of which adds code. A dense block of ESRGAN joins five."""
UNTRANSFORMED_SLOWDOWN = {True: 1.35, False: 1.6}
"""The factor by which arithmetic slows down when the kernel transforms the filters itself, by
whether the CPU has the 32 registers that hold a whole row of cells."""
REFERENCE_ISA = AVX512
"""The instruction set whose estimates choose the algorithm, whatever the CPU."""


@dataclass(frozen=True)
class WinogradConv(PackedWindowOp):
    """A 3x3 convolution that is computed in square blocks of `side` output pixels a side.

    A block is also its grain, so the blocks lie on one grid and give the same bits in every cut.
    Its inputs are one or more parts, which it reads as if their channels were concatenated, and
    then the weights.
    """

    channels: int
    side: int
    untransformed: bool
    """Whether its kernel transforms the filters itself."""

    def infer(self, x: TensorSpec, *_: TensorSpec) -> TensorSpec:
        return x._replace(shape=(*self.pixels(x), self.channels))

    def footprint(self, out: TensorSpec, *inputs: TensorSpec) -> tuple[Footprint, ...]:
        pixels = Footprint.aligned(out.rank, window_reaches(self.window) | {3: None})
        return *[pixels] * (len(inputs) - 1), self.weights_footprint(out)

    def grain(self, out: TensorSpec, *_: TensorSpec) -> Shape:
        return 1, self.side, self.side, self.tile.width

    def flops(self, out: TensorSpec, *inputs: TensorSpec) -> float:
        return 18 * _depth(inputs)

    def effort(self, out: TensorSpec, *inputs: TensorSpec) -> float:
        return _cell_flops(_depth(inputs), self.channels) * (1 + 2 / self.side) ** 2 / self.channels

    def native(self, out: TensorSpec, *inputs: TensorSpec) -> Launch:
        depth, rows = _depth(inputs), self.tile.rows
        block_bytes = 4 * (self.side + 2) ** 2 * (depth + self.tile.width)
        batch = round_up(max(BATCH_BYTES // block_bytes, MIN_BATCH), rows)
        batch = min(batch, winograd.MAX_BATCH // rows * rows)
        looks_ahead = (
            not self.untransformed
            and nominal(out.nbytes) >= FAR_BYTES
            and depth * self.tile.width >= MIN_PREFETCH_PRODUCTS
        )
        kernel = UntransformedWinogradKernel if self.untransformed else winograd.WinogradKernel
        return Launch(
            kernel(self.side, self.tile, unroll_for(depth), looks_ahead, len(inputs) - 1),
            (batch, *(slide.before for slide in self.window)),
            winograd.workspace_bytes(self.side, self.tile, batch, depth),
        )


@dataclass(frozen=True)
class WinogradFilters(Op):
    """Transforms divided 3x3 filters, from (blocks, 9 taps, filters) to (blocks, cells, filters).

    It goes down the columns and then along the rows, as the untransformed kernel does.
    """

    side: int

    def infer(self, taps: TensorSpec) -> TensorSpec:
        return taps._replace(shape=replace_at(taps.shape, 1, (self.side + 2) ** 2))

    def footprint(self, out: TensorSpec, taps: TensorSpec) -> tuple[Footprint]:
        return (Footprint.aligned(taps.rank, {1: None}),)

    def grain(self, out: TensorSpec, taps: TensorSpec) -> Shape:
        return 1, WHOLE, 1

    def compute(self, out: Tile, taps: Tile) -> None:
        transform = WINOGRAD_VARIANTS[self.side].taps
        rows = transform([ArrayNumber(taps.data[:, first : first + 3]) for first in (0, 3, 6)])
        for number, row in enumerate(rows):
            cells = transform([ArrayNumber(cells_of(row)[:, column]) for column in range(3)])
            for place, cell in enumerate(cells, number * len(rows)):
                out.data[:, place] = cells_of(cell)


def suits_winograd(window: Window, depth: int) -> bool:
    """Whether a convolution without groups might be done this way, at some size."""
    return depth > THIN_DEPTH and [slide[:3] for slide in window] == [(3, 1, 1)] * 2


def quickest_winograd(window: Window, depth: int, out: Shape, isa: Isa) -> WinogradConv | None:
    """The quickest variant for a convolution without groups, or None if the direct way is quicker.

    The side of a block decides the bits of the result, so it is the one that is quickest on
    REFERENCE_ISA. The CPU at hand only decides when the filters are transformed.
    """
    if not suits_winograd(window, depth):
        return None
    reference = _estimates(window, depth, out, REFERENCE_ISA)
    if (best := min(reference, key=reference.__getitem__)) is None:
        return None
    costs = _estimates(window, depth, out, isa)
    return min((op for op in costs if op and op.side == best.side), key=costs.__getitem__)


def _estimates(
    window: Window, depth: int, out: Shape, isa: Isa
) -> dict[WinogradConv | None, float]:
    """The time of each variant, and under None that of the direct convolution.

    Each counts operations: those of the arithmetic, and those that could be done while waiting for
    the weights.
    """
    images, height, width, channels = map(int, out)
    usual = RegisterTile.best(isa, channels)
    padded = round_up(channels, usual.width)
    waiting = 4 * depth * padded * FLOPS_PER_WEIGHT_BYTE
    costs: dict[WinogradConv | None, float] = {
        None: 9 * (2 * depth * padded * prod(out[:-1]) + waiting)
    }
    for side in WINOGRAD_VARIANTS:
        cells, count = (side + 2) ** 2, images * ceil_div(height, side) * ceil_div(width, side)
        flops = cells * _cell_flops(depth, padded, isa.lanes)
        stored = WinogradConv(usual, window, channels, side, untransformed=False)
        costs[stored] = flops * max(count, usual.rows) + cells * waiting
        if tile := untransformed_tile(isa, depth, channels):
            untransformed = WinogradConv(tile, window, channels, side, untransformed=True)
            slowdown = UNTRANSFORMED_SLOWDOWN[isa.registers >= 32]
            costs[untransformed] = flops * round_up(count, tile.rows) * slowdown + 9 * waiting
    return costs


def can_read_parts(channels: Sequence[int]) -> bool:
    """Whether the kernel can read parts with so many channels each, with no concatenation."""
    return len(channels) <= MAX_PARTS and all(
        not is_free(count) and count and (number == len(channels) or count % LINE_CELLS == 0)
        for number, count in enumerate(channels, 1)
    )


def _depth(inputs: Sequence[TensorSpec]) -> int:
    return sum(x.shape[-1] for x in inputs[:-1])


def _cell_flops(depth: int, channels: int, lanes: int = 1) -> int:
    """The operations for one cell of one block: its products, and its share of the transforms."""
    return 2 * depth * channels + TRANSFORM_FLOPS * (round_up(depth, lanes) + channels)
