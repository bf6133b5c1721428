"""Kernels that transpose, reshape, concatenate and slice.

They only copy cells, so they are specialised on the size of a cell and not on its type.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tilert.dtypes import DType
from tilert.jit.ir_builder import IrBuilder, TensorArgument
from tilert.jit.kernel import Kernel
from tilert.jit.values import Number, Pointer
from tilert.region import Shape

TRANSPOSE_BLOCK = 64
"""The cells in a transpose's innermost loop.

Each may lie in a cache line of its own, and this many lines stay in the first-level cache until the
next pass uses them again.
"""
NARROW = range(2, 5)
"""The numbers of channels for which a transpose shuffles whole vectors in registers.

Its two rounds of shuffles merge at most four vectors.
"""


def cell_type(dtype: DType) -> DType:
    """The unsigned integer type as large as `dtype`, so that types of one size share a kernel."""
    return np.dtype(f"u{dtype.itemsize}")


def unmasked(k: IrBuilder, count: Number, lanes: int) -> Iterator[tuple[Number, int]]:
    """Emits its body for whole vectors, then for the remaining cells as scalars (0 lanes).

    For light work this is faster than `k.vectors`: on some CPUs a masked store takes as long as ten
    plain ones.
    """
    whole = count // lanes * lanes
    with k.loop(whole, step=lanes) as cell:
        yield cell, lanes
    with k.loop(count, start=whole) as cell:
        yield cell, 0


def copy_row(k: IrBuilder, target: Pointer, source: Pointer, count: Number) -> None:
    """Emits a copy of `count` consecutive cells: by vectors, by 16 bytes, and one by one."""
    done: Number | int = 0
    for lanes in dict.fromkeys(nbytes // target.dtype.itemsize for nbytes in (4 * k.lanes, 16, 0)):
        stop = count // lanes * lanes if lanes else count
        with k.loop(stop, start=done, step=lanes or 1) as cell:
            (target + cell).store((source + cell).load(lanes))
        done = stop


@dataclass(frozen=True)
class TransposeKernel(Kernel):
    """Reorders axes: the output's axis i is the input's axis `order[i]`."""

    dtype: DType
    order: Shape
    inner: int
    """The output axis of the innermost loop."""
    narrow: int = 0
    """The number of channels, if they move to or from the last axis and are NARROW; else 0."""

    def emit(self, k: IrBuilder) -> None:
        rank, inner = len(self.order), self.inner
        out, x = k.tensor(self.dtype, rank), k.tensor(self.dtype, rank)
        x = x._replace(strides=[x.strides[axis] for axis in self.order])
        if self.order[-1] == rank - 1:
            with k.loops(out.sizes[:-1]) as index:
                copy_row(k, out.at(index), x.at(index), out.sizes[-1])
            return
        (middle,) = {rank - 1, self.order.index(rank - 1)} - {inner}
        outer = [1 if axis in (inner, middle) else size for axis, size in enumerate(out.sizes)]
        with k.loops(outer) as index:
            done = self._interleave(k, out, x, index, middle) if self.narrow else 0
            with k.loop(out.sizes[inner], start=done, step=TRANSPOSE_BLOCK) as first:
                with k.loop(out.sizes[middle]) as index[middle]:
                    stop = (first + TRANSPOSE_BLOCK).at_most(out.sizes[inner])
                    with k.loop(stop, start=first) as index[inner]:
                        out.at(index).store(x.at(index).load())

    def _interleave(
        self,
        k: IrBuilder,
        out: TensorArgument,
        x: TensorArgument,
        index: list[Number],
        short: int,
    ) -> Number:
        """Converts planes to pixels or back, a vector at a time: RRGGBB to RGBRGB, say.

        `short` is the output's axis of channels. Returns how many pixels are done, which is 0
        unless the tile's pixels have all their channels and lie end to end.
        """
        count, lanes, inner, index = self.narrow, k.lanes, self.inner, list(index)
        to_pixels = short == len(index) - 1
        pixels, planes = (out, x) if to_pixels else (x, out)
        dense = pixels.strides[inner].equals(count) & out.sizes[short].equals(count)
        whole = dense.choose(out.sizes[inner] // lanes * lanes, 0)
        with k.loop(whole, step=lanes) as index[inner]:
            rows = [planes.at(index) + planes.strides[short] * n for n in range(count)]
            if to_pixels:
                a, b, c, d = ([row.load(lanes) for row in rows] * 2)[:4]
                low, high = (u.shuffled([*range(2 * lanes)], v) for u, v in ((a, b), (c, d)))
                picks = [n * lanes + lane for lane in range(lanes) for n in range(count)]
                pixels.at(index).store(low.shuffled(picks, high))
            else:
                woven = pixels.at(index).load(count * lanes)
                for n, row in enumerate(rows):
                    row.store(woven.shuffled([*range(n, count * lanes, count)]))
        return whole


@dataclass(frozen=True)
class ReshapeKernel(Kernel):
    """Copies between two shapes whose axes are both made of the same finer axes.

    From (6, 4) to (2, 12), those are (2, 3, 4). Three parameters describe each: its size, or 0 if
    the tile sets that, and how many cells of an output axis and of an input axis one step covers.
    """

    dtype: DType
    ranks: tuple[int, int]
    owners: tuple[tuple[int, int], ...]
    """For each finer axis, the axes of the output and of the input that it is a part of."""

    def emit(self, k: IrBuilder) -> None:
        fine = [k.parameters(3) for _ in self.owners]
        out, x = (k.tensor(self.dtype, rank) for rank in self.ranks)
        axes = list(zip(self.owners, fine, strict=True))
        sizes = [n.equals(0).choose(out.sizes[a] // step, n) for (a, _), (n, step, _) in axes]
        out = out._replace(strides=[out.strides[a] * step for (a, _), (_, step, _) in axes])
        x = x._replace(strides=[x.strides[a] * step for (_, a), (_, _, step) in axes])
        for is_dense in k.branches(out.strides[-1].equals(1) & x.strides[-1].equals(1)):
            with k.loops(sizes[:-1] if is_dense else sizes) as index:
                if is_dense:
                    copy_row(k, out.at(index), x.at(index), sizes[-1])
                else:
                    out.at(index).store(x.at(index).load())


@dataclass(frozen=True)
class SameTypeKernel(Kernel):
    """A kernel whose output and data inputs have one element type and one rank."""

    dtype: DType
    rank: int


@dataclass(frozen=True)
class ConcatKernel(SameTypeKernel):
    """Copies `count` inputs into the output, one after another along `axis`."""

    axis: int
    count: int

    def emit(self, k: IrBuilder) -> None:
        out = k.tensor(self.dtype, self.rank)
        for _ in range(self.count):
            x = k.tensor(self.dtype, self.rank)
            with k.loops(x.sizes[:-1]) as index:
                copy_row(k, out.at(index), x.at(index), x.sizes[-1])
            out = out._replace(data=out.data + x.sizes[self.axis] * out.strides[self.axis])


@dataclass(frozen=True)
class SliceKernel(SameTypeKernel):
    """Takes every nth cell along each axis, backward from the end if n is negative.

    Its parameters are the n of each axis.
    """

    def emit(self, k: IrBuilder) -> None:
        steps = k.parameters(self.rank)
        out, x = k.tensor(self.dtype, self.rank), k.tensor(self.dtype, self.rank)
        corner = [(n < 0).choose(size - 1, 0) for n, size in zip(steps, x.sizes, strict=True)]
        strides = [step * stride for step, stride in zip(steps, x.strides, strict=True)]
        x = x._replace(data=x.at(corner), strides=strides)
        with k.loops(out.sizes[:-1]) as index:
            for dense in k.branches(steps[-1].equals(1)):
                if dense:
                    copy_row(k, out.at(index), x.at(index), out.sizes[-1])
                    continue
                with k.loop(out.sizes[-1]) as cell:
                    out.at(index)[cell] = x.at([*index, cell]).load()
