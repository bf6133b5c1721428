"""Operators that only native kernels compute, most of them on packed weights.

A pass puts these in place of the plain operators. It also packs the weights, which means laying
them out in the order in which the kernel reads them.
"""

import struct
from dataclasses import dataclass, replace
from math import prod
from typing import Any, ClassVar

from tilert.dtypes import DType
from tilert.jit.dots import FMA, Dot
from tilert.jit.kernel import Launch
from tilert.kernels.native.addresses import window_parameters, workspace_bytes
from tilert.kernels.native.channelwise import ChannelwiseKernel
from tilert.kernels.native.dense import DenseKernel, unroll_for
from tilert.kernels.native.movers import cell_type
from tilert.kernels.native.reductions import LayerNormKernel
from tilert.kernels.native.register_tiles import RegisterTile
from tilert.kernels.native.resampling import ResampleKernel
from tilert.kernels.native.sliding import CHUNK_RUNS, SlidingKernel
from tilert.kernels.native.vector_product import VectorProductKernel
from tilert.kernels.native.weights import Storage
from tilert.kernels.native.window_kernel import WindowKernel
from tilert.kernels.window import Window
from tilert.ops.base import WHOLE, Op, TensorSpec, broadcast_shapes
from tilert.ops.footprint import Follow, Footprint, blocks
from tilert.ops.resampling import Resample
from tilert.ops.windowed import window_outputs, window_reaches
from tilert.region import Shape, Tile, ceil_div
from tilert.sizes import nominal

THIN_DEPTH = 4
"""Up to this many input channels, a loop over one tap's channels is too short to be fast.

Such a convolution reads a whole row of its window as one tap, and does not use Winograd's method.
"""
CHUNK_PIXELS = (48, 384)
"""The fewest and the most output pixels in a chunk, which shares one pass over the weights."""
CHUNK_BYTES = 128 << 10
"""The bytes that a chunk's pixels should fit in: a quarter of a small second-level cache."""


@dataclass(frozen=True)
class NativeOnly(Op):
    """An operator that has no NumPy kernel. Only passes make one."""

    takes_epilogue: ClassVar[bool] = True
    foldable: ClassVar[bool] = False

    def compute(self, out: Tile, /, *inputs: Any, **_: Any) -> None:
        raise AssertionError(f"{type(self).__name__} has only a native kernel")


@dataclass(frozen=True)
class PackedWindowOp(NativeOnly):
    """A native operator that computes windows of input pixels, a register tile at a time."""

    tile: RegisterTile
    window: Window
    """The window, which is empty if each output pixel reads only its own input pixel."""

    @property
    def taps(self) -> int:
        return prod(slide.size for slide in self.window)

    def pixels(self, x: TensorSpec) -> Shape:
        """The output's shape, without its channels."""
        return window_outputs(self.window, x) if self.window else x.shape[:-1]

    def weights_footprint(self, out: TensorSpec) -> Footprint:
        """Each register tile's width of output channels reads one block of the packed weights."""
        return Footprint([Follow(out.rank - 1, blocks(self.tile.width, 1)), None, None])

    def launch(
        self, kernel: WindowKernel, out: TensorSpec, x: TensorSpec, *parameters: int
    ) -> Launch:
        """Chooses the size of a chunk, and passes it and the window before `parameters`."""
        fewest, most = CHUNK_PIXELS
        pixel_bytes = (
            x.dtype.itemsize * (nominal(x.shape[-1]) + nominal(out.shape[-1])) + 8 * self.taps
        )
        chunk = ceil_div(min(max(CHUNK_BYTES // pixel_bytes, fewest), most), self.tile.rows)
        chunk *= self.tile.rows
        workspace = workspace_bytes(x.shape[-1], chunk, self.taps + 1)
        parameters = (chunk, *window_parameters(self.window), *parameters)
        return Launch(kernel, parameters, workspace, workspace_bytes(0, chunk, 1))


@dataclass(frozen=True)
class Contraction(PackedWindowOp):
    """A convolution or a matrix product, with weights packed as `kernels/native/dense.py` says.

    Its further inputs are the tables of `weights.py` or of `zero_points.py` in that folder.
    """

    channels: int
    """The output channels, without those that pad the last block of weights."""
    groups: int = 1
    merged: bool = False
    """Whether a row of the window is read as one tap. Its pixels must then lie end to end."""
    dot: Dot = FMA
    storage: Storage | None = None

    def sum_type(self, first: DType) -> DType:
        return self.dot.sum_type

    def infer(self, x: TensorSpec, weights: TensorSpec, *_: TensorSpec) -> TensorSpec:
        batch, pixels = weights.rank - 3, self.pixels(x)
        leading = broadcast_shapes(pixels[:batch], weights.shape[:batch])
        return TensorSpec((*leading, *pixels[batch:], self.channels), self.dot.sum_type)

    def footprint(self, out: TensorSpec, x: TensorSpec, *w: TensorSpec) -> tuple[Footprint, ...]:
        batch, last, grain = w[0].rank - 3, out.rank - 1, self.grain(out)[-1]
        group = blocks(grain, x.shape[-1] // self.groups) if self.groups > 1 else None
        pixels = Footprint.aligned(x.rank, window_reaches(self.window) | {last: group})
        block = Follow(last, blocks(grain, ceil_div(grain, self.tile.width)))

        def batches(y: TensorSpec) -> Footprint:
            return Footprint.broadcast(y.shape[:batch], out.shape[:batch])

        def by_block(y: TensorSpec) -> Footprint:
            is_shared = y.shape[-3] != w[0].shape[-3]
            return Footprint([*batches(y), None if is_shared else block, None, None])

        weights = (by_block(y) if y.rank else Footprint() for y in w)
        return Footprint([*batches(x), *pixels[batch:]]), *weights

    def grain(self, out: TensorSpec, *_: TensorSpec) -> Shape:
        channels = self.channels // self.groups if self.groups > 1 else self.tile.width
        return (*[1] * (out.rank - 1), channels)

    def flops(self, out: TensorSpec, x: TensorSpec, weights: TensorSpec, *_: TensorSpec) -> float:
        return 2 * weights.shape[-2] * (self.storage.fields if self.storage else self.dot.terms)

    def effort(self, out: TensorSpec, *inputs: TensorSpec) -> float:
        return self.flops(out, *inputs) / self.dot.speedup

    def native(
        self, out: TensorSpec, x: TensorSpec, weights: TensorSpec, *tables: TensorSpec
    ) -> Launch:
        if self.merged:
            *outer, row = self.window
            plain = replace(self, window=(*outer, row._replace(size=1)), merged=False)
            merged_shape = (*x.shape[:-1], weights.shape[-2] // plain.taps * self.dot.terms)
            return plain.native(out, x._replace(shape=merged_shape), weights, *tables)
        depth, batch = x.shape[-1] // self.groups, weights.rank - 3
        corrections = tables[1].shape[-2] if tables and not self.storage else 0
        form = self.dot, corrections, self.storage
        if not self.window and self.groups == 1 and prod(out.shape[batch:-1]) == 1:
            return Launch(VectorProductKernel(out.rank, self.tile, batch, *form))
        unroll = unroll_for(depth // self.dot.terms)
        kernel = DenseKernel(out.rank, len(self.window), self.tile, batch, unroll, *form)
        launch = self.launch(kernel, out, x, depth, self.channels // self.groups)
        if self.storage:
            return launch._replace(workspace=launch.workspace + 4 * (depth + 4) * self.tile.width)
        # The sum of each pixel's cells takes less than one more row of the table of addresses.
        cell_sums = launch.operand_workspace if corrections > 1 else 0
        return launch._replace(workspace=launch.workspace + cell_sums)


@dataclass(frozen=True)
class PerChannel(PackedWindowOp):
    """A depthwise convolution if it is given weights; else the sum or maximum of each window."""

    combiner: str = "sum"
    slides: bool = False
    """Whether it uses SlidingKernel, whose register tile is a run of pixels in one row."""

    def infer(self, x: TensorSpec, *_: TensorSpec) -> TensorSpec:
        return x._replace(shape=(*self.pixels(x), x.shape[-1]))

    def footprint(self, out: TensorSpec, x: TensorSpec, *w: TensorSpec) -> tuple[Footprint, ...]:
        pixels = Footprint.aligned(x.rank, window_reaches(self.window))
        return pixels, *[self.weights_footprint(out)] * len(w)

    def grain(self, out: TensorSpec, *_: TensorSpec) -> Shape:
        return (*[1] * (out.rank - 1), self.tile.width)

    def flops(self, out: TensorSpec, x: TensorSpec, *weights: TensorSpec) -> float:
        return self.taps * (2 if weights else 1)

    def native(self, out: TensorSpec, x: TensorSpec, *weights: TensorSpec) -> Launch:
        form = out.rank, len(self.window), self.tile, self.combiner, bool(weights)
        if not self.slides:
            return self.launch(ChannelwiseKernel(*form), out, x)
        row = self.window[-1]
        chunk = CHUNK_RUNS * self.tile.rows * row.stride + row.size
        workspace = workspace_bytes(x.shape[-1], chunk, self.taps // row.size + 1)
        parameters = chunk, *window_parameters(self.window)
        return Launch(SlidingKernel(*form, row.size, row.stride), parameters, workspace)


@dataclass(frozen=True)
class TableResample(NativeOnly):
    """A Resample whose taps are computed ahead of time.

    Its second input holds their cells and its third, if any, their weights, each as (outputs,
    taps).
    """

    takes_epilogue: ClassVar[bool] = False

    plain: Resample

    def infer(self, x: TensorSpec, *_: TensorSpec) -> TensorSpec:
        return self.plain.infer(x)

    def footprint(
        self, out: TensorSpec, x: TensorSpec, *tables: TensorSpec
    ) -> tuple[Footprint, ...]:
        rows = Footprint([Follow(self.plain.axis), None])
        return (*self.plain.footprint(out, x), *[rows] * len(tables))

    def flops(self, out: TensorSpec, x: TensorSpec, *_: TensorSpec) -> float:
        return self.plain.flops(out, x)

    def native(self, out: TensorSpec, x: TensorSpec, *_: TensorSpec) -> Launch:
        copies = self.plain.sampler.copies
        dtype = cell_type(x.dtype) if copies else x.dtype
        return Launch(ResampleKernel(dtype, x.rank, self.plain.axis, weighted=not copies))


@dataclass(frozen=True)
class LayerNorm(NativeOnly):
    """Gives each row, along the last axis, a mean of 0 and a variance of 1."""

    epsilon: float

    def infer(self, x: TensorSpec) -> TensorSpec:
        return x

    def footprint(self, out: TensorSpec, x: TensorSpec) -> tuple[Footprint]:
        return (Footprint.aligned(x.rank),)

    def grain(self, out: TensorSpec, x: TensorSpec) -> Shape:
        return (*[1] * (out.rank - 1), WHOLE)

    def flops(self, out: TensorSpec, x: TensorSpec) -> float:
        # The mean takes one operation, the variance three, and normalising two.
        return 6

    def native(self, out: TensorSpec, x: TensorSpec) -> Launch:
        return Launch(LayerNormKernel(x.rank), struct.unpack("q", struct.pack("d", self.epsilon)))
