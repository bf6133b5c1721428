"""Operators that combine the cells along some axes: reductions and softmax."""

from dataclasses import dataclass
from math import prod
from typing import Literal

from tilert.dtypes import FLOAT64, kind
from tilert.jit.kernel import Launch
from tilert.kernels.native.functions import TYPES
from tilert.kernels.native.reductions import ReduceKernel, SoftmaxKernel
from tilert.kernels.numpy import reductions
from tilert.kernels.numpy.elementwise import PORTABLE_FUNCTIONS
from tilert.ops.base import Op, TensorSpec, collapsed, common_type, require
from tilert.ops.footprint import Footprint, blocks
from tilert.ops.rows import RowOp
from tilert.region import Shape, Tile, ceil_div

Reducer = Literal["sum", "mean", "prod", "max", "min"]


@dataclass(frozen=True)
class Reduce(Op):
    """Reduces `axes`, which are sorted, to size 1. Floats accumulate in float64."""

    reducer: Reducer
    axes: Shape

    def infer(self, x: TensorSpec) -> TensorSpec:
        require(all(axis < x.rank for axis in self.axes), f"it has no axes {self.axes}")
        kinds = "fiub" if self.reducer in ("mean", "max", "min") else "fiu"
        return TensorSpec(collapsed(x.shape, self.axes), common_type(kinds, x))

    def footprint(self, out: TensorSpec, x: TensorSpec) -> tuple[Footprint]:
        return (Footprint.aligned(x.rank, dict.fromkeys(self.axes)),)

    def flops(self, out: TensorSpec, x: TensorSpec) -> float:
        return prod(x.shape[axis] for axis in self.axes)

    def compute(self, out: Tile, x: Tile) -> None:
        reductions.reduce(out.data, x.data, self.axes, self.reducer)

    def native(self, out: TensorSpec, x: TensorSpec) -> Launch | None:
        is_whole_mean = self.reducer == "mean" and kind(x.dtype) != "f"
        if self.reducer == "prod" or is_whole_mean or x.dtype not in TYPES:
            return None
        sizes = [x.shape[axis] for axis in self.axes]
        combiner, divisor = ("sum", prod(sizes)) if self.reducer == "mean" else (self.reducer, 1)
        kernel = ReduceKernel(combiner, x.rank, self.axes, x.dtype, out.dtype)
        return Launch(kernel, (divisor, *sizes))

    def permuted(self, order: Shape) -> Op:
        return Reduce(self.reducer, tuple(sorted(order.index(axis) for axis in self.axes)))


@dataclass(frozen=True)
class BlockReduce(Op):
    """Reduces each block of the input to one cell. Sums of floats are given as float64.

    A long Reduce becomes one of these, which can be cut, and a short Reduce of its result.
    """

    reducer: Literal["sum", "max", "min"]
    block: Shape

    def infer(self, x: TensorSpec) -> TensorSpec:
        widens = self.reducer == "sum" and kind(x.dtype) == "f"
        return TensorSpec(tuple(map(ceil_div, x.shape, self.block)), FLOAT64 if widens else x.dtype)

    def footprint(self, out: TensorSpec, x: TensorSpec) -> tuple[Footprint]:
        reaches = (blocks(1, size) for size in self.block)
        return (Footprint.aligned(x.rank, dict(enumerate(reaches))),)

    def flops(self, out: TensorSpec, x: TensorSpec) -> float:
        return prod(self.block)

    def temporaries(self, out: TensorSpec, x: TensorSpec) -> int:
        return super().temporaries(out._replace(shape=(out.size, *self.block)))

    def compute(self, out: Tile, x: Tile) -> None:
        reductions.reduce_blocks(out.data, x.data, self.block, self.reducer)

    def native(self, out: TensorSpec, x: TensorSpec) -> Launch | None:
        if x.dtype not in TYPES:
            return None
        sizes = {axis: size for axis, size in enumerate(self.block) if size > 1}
        kernel = ReduceKernel(self.reducer, x.rank, tuple(sizes), x.dtype, out.dtype)
        return Launch(kernel, (1, *sizes.values()))


@dataclass(frozen=True)
class Softmax(RowOp):
    """Computes exp(x) / sum(exp(x)) along `axis`."""

    def infer(self, x: TensorSpec) -> TensorSpec:
        require(self.axis < x.rank, f"it has no axis {self.axis}")
        return TensorSpec(x.shape, common_type("f", x))

    def effort(self, out: TensorSpec, x: TensorSpec) -> float:
        # The scheduler's estimate allows for exp, which takes many instructions.
        return 40

    def flops(self, out: TensorSpec, x: TensorSpec) -> float:
        # Each element goes through a maximum, a subtraction, exp, a sum and a division.
        return 5

    def compute(self, out: Tile, x: Tile) -> None:
        reductions.softmax(out.data, x.data, self.axis)

    def fold(self, out: Tile, x: Tile) -> None:
        reductions.softmax(out.data, x.data, self.axis, PORTABLE_FUNCTIONS["exp"].apply)

    def machine_dependence(self, *_: TensorSpec) -> str:
        return "NumPy computes its exp"

    def native(self, out: TensorSpec, x: TensorSpec) -> Launch | None:
        return Launch(SoftmaxKernel(x.dtype, x.rank, self.axis)) if x.dtype in TYPES else None
