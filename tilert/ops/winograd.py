"""3x3 convolution with less arithmetic."""

from dataclasses import dataclass
from math import prod

from tilert.kernels.native import winograd
from tilert.kernels.native.dense import unroll_for
from tilert.kernels.native.kernel import Launch
from tilert.kernels.native.tiling import RegisterTile
from tilert.kernels.window import Window
from tilert.ops.base import TensorSpec
from tilert.ops.footprint import Follow, Footprint, blocks
from tilert.ops.packed import THIN_DEPTH, NativeOnly
from tilert.ops.windowed import window_outputs, window_reaches
from tilert.region import Shape, ceil_div, round_up

BATCH_BLOCKS = (18, 48)
"""The least and the most blocks that share one pass over the weights."""
BATCH_BYTES = 160 << 10
"""What a batch's transformed inputs and products should fit in."""
TRANSFORM_FLOPS = 11
"""What a cell of a transformed block costs, per channel, in a contraction's operations."""
FLOPS_PER_WEIGHT_BYTE = 4
"""The arithmetic that could be done in the time lost waiting for a byte of weights."""


@dataclass(frozen=True)
class MinimalConv(NativeOnly):
    """Its blocks are its grain, so they lie on one grid however it is cut."""

    tile: RegisterTile
    window: Window
    channels: int
    side: int

    def infer(self, x: TensorSpec, weights: TensorSpec) -> TensorSpec:
        return x._replace(shape=(*window_outputs(self.window, x), self.channels))

    def footprint(self, out: TensorSpec, x: TensorSpec, _: TensorSpec) -> tuple[Footprint, ...]:
        return (
            Footprint.aligned(x.rank, window_reaches(self.window) | {3: None}),
            Footprint([Follow(3, blocks(self.tile.width, 1)), None, None]),
        )

    def grain(self, out: TensorSpec, *_: TensorSpec) -> Shape:
        return 1, self.side, self.side, self.tile.width

    def flops(self, out: TensorSpec, x: TensorSpec, weights: TensorSpec) -> float:
        return 18 * x.shape[-1]

    def effort(self, out: TensorSpec, x: TensorSpec, weights: TensorSpec) -> float:
        return _cell_flops(x.shape[-1], self.channels) * (1 + 2 / self.side) ** 2 / self.channels

    def native(self, out: TensorSpec, x: TensorSpec, weights: TensorSpec) -> Launch:
        depth, (fewest, most) = x.shape[-1], BATCH_BLOCKS
        block_bytes = 4 * (self.side + 2) ** 2 * (depth + self.tile.width)
        batch = round_up(min(max(BATCH_BYTES // block_bytes, fewest), most), self.tile.rows)
        return Launch(
            winograd.Winograd(self.side, self.tile, unroll_for(depth)),
            (batch, *(slide.before for slide in self.window)),
            winograd.workspace_bytes(self.side, self.tile, batch, depth),
        )


def suits(window: Window, depth: int) -> bool:
    """Whether a convolution without groups might be done this way, on some CPU."""
    return depth > THIN_DEPTH and [slide[:3] for slide in window] == [(3, 1, 1)] * 2


def best_side(window: Window, depth: int, out: Shape, tile: RegisterTile) -> int | None:
    """The quickest size of block for a convolution without groups; None if direct is quicker."""
    if not suits(window, depth):
        return None
    images, height, width, _ = out
    channels = round_up(out[-1], tile.width)
    waiting = 4 * depth * channels * FLOPS_PER_WEIGHT_BYTE
    costs: dict[int | None, float] = {None: 9 * (2 * depth * channels * prod(out[:-1]) + waiting)}
    for side in winograd.SCHEMES:
        count = max(images * ceil_div(height, side) * ceil_div(width, side), tile.rows)
        costs[side] = (side + 2) ** 2 * (count * _cell_flops(depth, channels, tile.lanes) + waiting)
    return min(costs, key=costs.__getitem__)


def _cell_flops(depth: int, channels: int, lanes: int = 1) -> int:
    return 2 * depth * channels + TRANSFORM_FLOPS * (round_up(depth, lanes) + channels)
