"""Kernels that make indices, and that read by them."""

from dataclasses import dataclass

from tilert.dtypes import FLOAT64, INT64, DType
from tilert.jit.ir_builder import IrBuilder
from tilert.jit.kernel import Kernel
from tilert.kernels.native.movers import SameTypeKernel, copy_row
from tilert.region import Shape


@dataclass(frozen=True)
class RangeKernel(Kernel):
    """Writes start + position * step, computed in 64 bits."""

    dtype: DType

    def emit(self, k: IrBuilder) -> None:
        out, wide = k.tensor(self.dtype, 1), FLOAT64 if self.dtype.kind == "f" else INT64
        start, step = (k.tensor(self.dtype, 0).data.load().to(wide) for _ in range(2))
        with k.loop(out.sizes[0]) as cell:
            out.data[cell] = (start + (out.origin[0] + cell).to(wide) * step).to(self.dtype)


@dataclass(frozen=True)
class GatherKernel(SameTypeKernel):
    """Reads the data at the indices that one further input gives for each of `axes`.

    Its parameters are the data's sizes on those axes. It refuses an index that lies outside.
    """

    axes: Shape
    index_types: tuple[DType, ...]
    by_rows: bool
    """Whether a whole row of the output has one set of indices, and so is a row of the data."""

    def emit(self, k: IrBuilder) -> None:
        extents = k.parameters(len(self.axes))
        out, x = k.tensor(self.dtype, self.rank), k.tensor(self.dtype, self.rank)
        indices = [k.tensor(dtype, self.rank) for dtype in self.index_types]
        with k.loops(out.sizes[:-1] if self.by_rows else out.sizes) as position:
            source = list(position)
            for axis, extent, given in zip(self.axes, extents, indices, strict=True):
                index = given.at(position).load().to(INT64)
                if given.data.dtype.kind == "i":
                    index = (index < 0).choose(index + extent, index)
                with k.when(~index.within(extent)):
                    k.leave(1)
                source[axis] = index - x.origin[axis]
            if self.by_rows:
                copy_row(k, out.at(position), x.at(source), out.sizes[-1])
            else:
                out.at(position).store(x.at(source).load())
