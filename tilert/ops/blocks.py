"""Operators for products whose input may be rounded to 8 bits, a block of cells at a time."""

from dataclasses import dataclass

import numpy as np

from tilert.dtypes import FLOAT32
from tilert.jit.dots import Dot
from tilert.jit.kernel import Launch
from tilert.kernels.native.block_product import (
    BLOCKS,
    HIGHEST_STEP,
    SMALLEST_PEAK,
    BlockProductKernel,
    row_bytes,
)
from tilert.kernels.native.weights import Storage
from tilert.ops.base import Op, TensorSpec, require
from tilert.ops.footprint import Footprint
from tilert.ops.packed import PackedWindowOp
from tilert.ops.rows import RowOp
from tilert.region import Shape, Tile


@dataclass(frozen=True)
class RoundBlocks(RowOp):
    """Rounds each block of a row to multiples of 1/127 of its peak, which is its largest magnitude.

    The rows lie along the last axis. A block with a cell that is not finite becomes NaN.
    """

    block: int

    def infer(self, x: TensorSpec) -> TensorSpec:
        require(x.dtype == FLOAT32 and self.axis == x.rank - 1, "it takes rows of float32")
        require(self.block in BLOCKS and x.shape[-1] % self.block == 0, "it takes whole blocks")
        return x

    def flops(self, out: TensorSpec, x: TensorSpec) -> float:
        return 5

    def compute(self, out: Tile, x: Tile) -> None:
        cells = x.data.reshape(*x.data.shape[:-1], -1, self.block)
        peak = np.abs(cells).max(-1, keepdims=True)
        factor = np.where(peak < SMALLEST_PEAK, 0, HIGHEST_STEP / peak)
        rounded = np.rint(cells * factor) * (peak / HIGHEST_STEP + peak * 0)
        out.data[...] = rounded.reshape(out.data.shape)

    def permuted(self, order: Shape) -> Op | None:  # type: ignore[override]
        return super().permuted(order) if order[-1] == self.axis else None


@dataclass(frozen=True)
class BlockProduct(PackedWindowOp):
    """RoundBlocks and then a matrix product, by `kernels/native/block_product.py`.

    Its inputs are the rows, the packed weights and their tables.
    """

    channels: int
    dot: Dot
    storage: Storage
    block: int

    def infer(self, x: TensorSpec, *_: TensorSpec) -> TensorSpec:
        return x._replace(shape=(*x.shape[:-1], self.channels))

    def footprint(self, out: TensorSpec, x: TensorSpec, *w: TensorSpec) -> tuple[Footprint, ...]:
        blocks = (self.weights_footprint(out) if y.shape[0] > 1 else Footprint.whole(3) for y in w)
        return Footprint.aligned(x.rank, {x.rank - 1: None}), *blocks

    def grain(self, out: TensorSpec, *_: TensorSpec) -> Shape:
        return (*[1] * (out.rank - 1), self.tile.width)

    def flops(self, out: TensorSpec, x: TensorSpec, *_: TensorSpec) -> float:
        return 2 * x.shape[-1]

    def effort(self, out: TensorSpec, *inputs: TensorSpec) -> float:
        return self.flops(out, *inputs) / self.dot.speedup

    def native(self, out: TensorSpec, x: TensorSpec, *_: TensorSpec) -> Launch:
        tile = self.tile._replace(rows=1) if x.size == x.shape[-1] else self.tile
        kernel = BlockProductKernel(out.rank, 0, tile, self.dot, self.storage, self.block)
        launch = self.launch(kernel, out, x, pitch := row_bytes(x.shape[-1], self.block, self.dot))
        chunk = launch.parameters[0] if tile.rows > 1 else 1
        return launch._replace(workspace=launch.workspace + chunk * pitch)
