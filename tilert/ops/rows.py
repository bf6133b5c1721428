"""Operators that work on whole rows along one axis: argmax, argmin and running totals."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tilert.dtypes import INT64
from tilert.jit.kernel import Launch
from tilert.kernels.native.functions import TYPES
from tilert.kernels.native.reductions import RunningSumKernel
from tilert.kernels.numpy import reductions
from tilert.ops.base import WHOLE, Op, TensorSpec, common_type, replace_at, require
from tilert.ops.footprint import Footprint
from tilert.region import Shape, Tile

Accumulator = Literal["sum", "prod", "logsumexp"]


@dataclass(frozen=True)
class RowOp(Op):
    """An operator that treats each row along `axis` by itself, and so is never cut along it."""

    axis: int

    def footprint(self, out: TensorSpec, x: TensorSpec) -> tuple[Footprint]:
        return (Footprint.aligned(x.rank, {self.axis: None}),)

    def grain(self, out: TensorSpec, x: TensorSpec) -> Shape:
        return replace_at((1,) * out.rank, self.axis, WHOLE)

    def permuted(self, order: Shape) -> Op:
        return replace(self, axis=order.index(self.axis))


@dataclass(frozen=True)
class ArgExtreme(RowOp):
    """The index of a row's first, or last, extreme value. NaN is more extreme than any number."""

    largest: bool
    last: bool = False

    def infer(self, x: TensorSpec) -> TensorSpec:
        require(self.axis < x.rank, f"it has no axis {self.axis}")
        common_type("fiub", x)
        out = TensorSpec(replace_at(x.shape, self.axis, 1), INT64)
        require(x.size or not out.size, "an empty axis has no largest or smallest value")
        return out

    def flops(self, out: TensorSpec, x: TensorSpec) -> float:
        return x.shape[self.axis]

    def compute(self, out: Tile, x: Tile) -> None:
        reductions.arg_extreme(out.data, x.data, self.axis, largest=self.largest, last=self.last)


@dataclass(frozen=True)
class Cumulative(RowOp):
    """Running totals along `axis`, which for floats accumulate in float64.

    An exclusive total leaves its own cell out: the sums of (1, 2, 3) are then (0, 1, 3).
    """

    reducer: Accumulator
    exclusive: bool = False
    reverse: bool = False

    @property
    def foldable(self) -> bool:  # type: ignore[override]
        return self.reducer != "logsumexp"

    def machine_dependence(self, *_: TensorSpec) -> str | None:
        return None if self.foldable else "NumPy computes its exp and log"

    def infer(self, x: TensorSpec) -> TensorSpec:
        require(self.axis < x.rank, f"it has no axis {self.axis}")
        return TensorSpec(x.shape, common_type("f" if self.reducer == "logsumexp" else "fiu", x))

    def compute(self, out: Tile, x: Tile) -> None:
        totals, cells = (np.flip(t.data, self.axis) if self.reverse else t.data for t in (out, x))
        reductions.accumulate(totals, cells, self.axis, self.reducer, exclusive=self.exclusive)

    def native(self, out: TensorSpec, x: TensorSpec) -> Launch | None:
        if self.reducer != "sum" or x.dtype not in TYPES:
            return None
        return Launch(RunningSumKernel(x.dtype, x.rank, self.axis, self.exclusive, self.reverse))
