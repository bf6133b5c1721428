"""Operators that change the size of an image: padding, resizing, trading depth for space."""

from dataclasses import dataclass, replace
from math import prod
from typing import Literal

import numpy as np

from tilert.dtypes import FLOAT32, INT64
from tilert.jit.kernel import Launch
from tilert.kernels.native.movers import cell_type
from tilert.kernels.native.resampling import PadKernel, ShuffleKernel
from tilert.kernels.numpy.elementwise import ANYTHING
from tilert.kernels.sampling import Sampler
from tilert.ops.base import WHOLE, Op, TensorSpec, common_type, replace_at, require
from tilert.ops.footprint import Footprint, Reach, blocks, shifted
from tilert.ops.movers import Mover
from tilert.region import Array, Shape, Tile
from tilert.sizes import holds_sizes, is_free

ChannelOrder = Literal["DCR", "CRD"]
"""The order of a deep tensor's channels, by ONNX's names.

DCR is (*place in the block, channel), and CRD is (channel, *place in the block).
"""


@dataclass(frozen=True)
class Pad(Mover):
    """Surrounds its first input with copies of its second, which has one element."""

    widths: tuple[tuple[int, int], ...]
    """For each axis, how many cells are added before and after the input."""

    def infer(self, x: TensorSpec, fill: TensorSpec) -> TensorSpec:
        require(len(self.widths) == x.rank, f"it needs padding for each of {x.rank} axes")
        require(all(n >= 0 for sides in self.widths for n in sides), "padding may not be negative")
        require(fill.size == 1, "it pads with a single value")
        shape = tuple(size + sum(sides) for size, sides in zip(x.shape, self.widths, strict=True))
        return TensorSpec(shape, common_type(ANYTHING, x, fill))

    def footprint(self, out: TensorSpec, x: TensorSpec, fill: TensorSpec) -> tuple[Footprint, ...]:
        shifts: dict[int, Reach | None] = {
            axis: shifted(-before, -before)
            for axis, (before, _) in enumerate(self.widths)
            if is_free(before) or before
        }
        return Footprint.aligned(x.rank, shifts), Footprint.whole(fill.rank)

    def temporaries(self, out: TensorSpec, x: TensorSpec, fill: TensorSpec) -> int:
        return 0

    def compute(self, out: Tile, x: Tile, fill: Tile) -> None:
        inside, value = out.data, fill.data.reshape(())
        if not x.data.size:
            inside[...] = value
            return
        for axis, (before, _) in enumerate(self.widths):
            start, stop = (edge + before - out.origin[axis] for edge in x.bounds(axis))
            head, inside, tail = np.split(inside, [start, stop], axis)
            head[...] = tail[...] = value
        inside[...] = x.data

    def native(self, out: TensorSpec, x: TensorSpec, fill: TensorSpec) -> Launch | None:
        befores = tuple(before for before, _ in self.widths)
        return Launch(PadKernel(cell_type(x.dtype), x.rank), befores) if befores else None

    def permuted(self, order: Shape) -> Op:
        return Pad(tuple(self.widths[axis] for axis in order))


@dataclass(frozen=True)
class Resample(Op):
    """Resizes or extends one axis. If its sampler only copies, it is exact for any type."""

    axis: int
    sampler: Sampler

    def infer(self, x: TensorSpec) -> TensorSpec:
        extent, size = self.sampler.extent, self.sampler.size
        fits = x.shape[self.axis : self.axis + 1] == (extent,)
        require(fits, f"its input must have {extent} cells along axis {self.axis}")
        require(size == 0 or (size > 0 and extent > 0), f"it cannot make {size} cells of {extent}")
        dtype = common_type(ANYTHING if self.sampler.copies else "f", x)
        return TensorSpec(replace_at(x.shape, self.axis, size), dtype)

    def footprint(self, out: TensorSpec, x: TensorSpec) -> tuple[Footprint]:
        """A sampler's reach is no formula, so a flexible plan reads the axis whole."""
        reach = None if holds_sizes(self.sampler) else self.sampler.reach
        return (Footprint.aligned(x.rank, {self.axis: reach}),)

    def flops(self, out: TensorSpec, x: TensorSpec) -> float:
        return 0 if self.sampler.copies else 2 * self.sampler.width

    def temporaries(self, out: TensorSpec, x: TensorSpec) -> int:
        tables = 10 * np.dtype(np.float64).itemsize * out.shape[self.axis] * self.sampler.width
        return tables + x.nbytes + 2 * out.nbytes

    def compute(self, out: Tile, x: Tile) -> None:
        cells, weights = self.sampler.taps(np.arange(*out.bounds(self.axis)))
        cells = cells - x.origin[self.axis]
        # Without this one copy, `take` would copy a strided array for each tap.
        data = np.ascontiguousarray(x.data)
        out.data[...] = data.take(cells[:, 0], self.axis)
        if weights is None:
            return
        factors = weights.T.astype(data.dtype)[..., *[None] * (data.ndim - 1 - self.axis)]
        np.multiply(out.data, factors[0], out=out.data)
        for tap in range(1, self.sampler.width):
            term = data.take(cells[:, tap], self.axis)
            np.add(out.data, np.multiply(term, factors[tap], out=term), out=out.data)

    def permuted(self, order: Shape) -> Op:
        return replace(self, axis=order.index(self.axis))

    def describe(self, x: TensorSpec) -> str:
        return f"{type(self.sampler).__name__.lower()} {self.sampler.extent} to {self.sampler.size}"


@dataclass(frozen=True)
class SamplerTaps(Op):
    """A table of (outputs, taps): the input cells that each output reads, or else their weights."""

    sampler: Sampler
    weights: bool = False

    def infer(self) -> TensorSpec:
        shape = self.sampler.size, self.sampler.width
        return TensorSpec(shape, FLOAT32 if self.weights else INT64)

    def footprint(self, out: TensorSpec) -> tuple[()]:
        return ()

    def grain(self, out: TensorSpec) -> Shape:
        return 1, WHOLE

    def temporaries(self, out: TensorSpec) -> int:
        return 4 * super().temporaries(out)

    def compute(self, out: Tile) -> None:
        out.data[...] = self.sampler.taps(np.arange(*out.bounds(0)))[self.weights]


@dataclass(frozen=True)
class _BlockShuffle(Mover):
    """Moves cells between a deep and a wide tensor, which are both channels-last.

    Each pixel of the deep one holds a block of pixels of the wide one. With a block of (2, 2), the
    deep shape (1, 3, 3, 8) goes with the wide shape (1, 6, 6, 2).
    """

    block: Shape
    order: ChannelOrder = "DCR"

    def temporaries(self, out: TensorSpec, x: TensorSpec) -> int:
        return 0

    def native(self, out: TensorSpec, x: TensorSpec) -> Launch | None:
        widens = isinstance(self, DepthToSpace)
        kernel = ShuffleKernel(cell_type(x.dtype), x.rank, widens, self.order == "CRD")
        return Launch(kernel, self.block) if self.block else None

    def _check(self, x: TensorSpec) -> None:
        rank = len(self.block) + 2
        require(x.rank == rank, f"its input must have {rank} axes, not {x.rank}")
        require(min(self.block, default=1) > 0, "a block's sizes must be at least 1")
        require(self.order in ("DCR", "CRD"), f'its mode must be DCR or CRD, not "{self.order}"')

    def _align(self, deep: Array, wide: Array) -> tuple[Array, Array]:
        """Views of both arrays as (batch, pixel, place, pixel, place, ..., channel).

        Axes are only split and reordered, which never copies, so a write to a view reaches its
        array.
        """
        batch, *pixels, _ = deep.shape
        rank, channels = len(pixels), wide.shape[-1]
        if self.order == "DCR":
            deep = deep.reshape(batch, *pixels, *self.block, channels)
        else:
            deep = np.moveaxis(deep.reshape(batch, *pixels, channels, *self.block), rank + 1, -1)
        pairs = (axis for pixel in range(1, rank + 1) for axis in (pixel, pixel + rank))
        deep = deep.transpose(0, *pairs, -1)
        return deep, wide.reshape(deep.shape)


@dataclass(frozen=True)
class DepthToSpace(_BlockShuffle):
    """Spreads each pixel's channels over a block of pixels: a pixel shuffle."""

    def infer(self, x: TensorSpec) -> TensorSpec:
        self._check(x)
        batch, *pixels, channels = x.shape
        places = prod(self.block)
        require(channels % places == 0, f"{channels} channels do not fill blocks of {self.block}")
        sizes = (size * factor for size, factor in zip(pixels, self.block, strict=True))
        return x._replace(shape=(batch, *sizes, channels // places))

    def footprint(self, out: TensorSpec, x: TensorSpec) -> tuple[Footprint]:
        channels = blocks(1, prod(self.block)) if self.order == "CRD" else None
        reaches = [*(blocks(factor, 1) for factor in self.block), channels]
        return (Footprint.aligned(x.rank, dict(enumerate(reaches, 1))),)

    def grain(self, out: TensorSpec, x: TensorSpec) -> Shape:
        return (1, *self.block, 1 if self.order == "CRD" else WHOLE)

    def compute(self, out: Tile, x: Tile) -> None:
        deep, wide = self._align(x.data, out.data)
        wide[...] = deep


@dataclass(frozen=True)
class SpaceToDepth(_BlockShuffle):
    """Gathers each block of pixels into the channels of one pixel."""

    def infer(self, x: TensorSpec) -> TensorSpec:
        self._check(x)
        batch, *pixels, channels = x.shape
        axes = list(zip(pixels, self.block, strict=True))
        fits = all(size % factor == 0 for size, factor in axes)
        require(fits, f"{tuple(pixels)} cells do not divide into blocks of {self.block}")
        sizes = (size // factor for size, factor in axes)
        return x._replace(shape=(batch, *sizes, channels * prod(self.block)))

    def footprint(self, out: TensorSpec, x: TensorSpec) -> tuple[Footprint]:
        channels = blocks(prod(self.block), 1) if self.order == "CRD" else None
        reaches = [*(blocks(1, factor) for factor in self.block), channels]
        return (Footprint.aligned(x.rank, dict(enumerate(reaches, 1))),)

    def grain(self, out: TensorSpec, x: TensorSpec) -> Shape:
        return (*[1] * (x.rank - 1), prod(self.block) if self.order == "CRD" else WHOLE)

    def compute(self, out: Tile, x: Tile) -> None:
        deep, wide = self._align(out.data, x.data)
        deep[...] = wide
