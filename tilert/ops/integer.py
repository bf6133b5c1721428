"""The operator for convolutions and matrix products of 8-bit integers, whose sums are exact."""

from dataclasses import dataclass
from math import prod
from typing import ClassVar

import numpy as np

from tilert.dtypes import FLOAT32, FLOAT64, INT8, INT32, INT64, UINT8, DType
from tilert.ops.base import Op, TensorSpec, require
from tilert.ops.footprint import Footprint
from tilert.ops.matmul import MatMul
from tilert.ops.windowed import Conv
from tilert.region import Shape, Tile

BYTES = (INT8, UINT8)
FLOAT32_TERMS = 2**24 // 255**2
"""Up to this many products of 8-bit differences sum to a number that float32 holds exactly."""
INT32_TERMS = 2**31 // 255**2
"""Up to this many of them cannot overflow int32."""


@dataclass(frozen=True)
class IntegerProduct(Op):
    """Computes `plain` of x - x_zero and w - w_zero, as int32, which wraps around.

    Its inputs are x, w, x_zero and w_zero. `x_zero` is a scalar. `w_zero` has the rank of w, and a
    size of 1 on the axes that are summed.
    """

    takes_epilogue: ClassVar[bool] = True

    plain: Conv | MatMul

    def summed_axes(self, rank: int) -> Shape:
        """The axes of the weights that one output sums over."""
        return tuple(range(1, rank)) if isinstance(self.plain, Conv) else (rank - 2,)

    def terms(self, w: TensorSpec) -> int:
        return prod(w.shape[axis] for axis in self.summed_axes(w.rank))

    def sum_type(self, first: DType) -> DType:
        return INT32

    def infer(
        self, x: TensorSpec, w: TensorSpec, x_zero: TensorSpec, w_zero: TensorSpec
    ) -> TensorSpec:
        require(x.dtype in BYTES and w.dtype in BYTES, "it takes 8-bit integers")
        agree = (x_zero.dtype, w_zero.dtype) == (x.dtype, w.dtype)
        require(agree, "a zero point must have the type of its tensor")
        out = self.plain.infer(*_typed(INT32, x, w))
        summed = self.summed_axes(w.rank)
        fits = w_zero.rank == w.rank and all(
            size == 1 or (axis not in summed and size == w.shape[axis])
            for axis, size in enumerate(w_zero.shape)
        )
        require(fits and not x_zero.rank, "its zero points do not fit its inputs")
        return out

    def footprint(
        self, out: TensorSpec, x: TensorSpec, w: TensorSpec, x_zero: TensorSpec, w_zero: TensorSpec
    ) -> tuple[Footprint, ...]:
        cells, weights = self.plain.footprint(out, x, w)
        pairs = zip(weights, w_zero.shape, strict=True)
        zeros = Footprint(None if size == 1 else follow for follow, size in pairs)
        return cells, weights, Footprint(), zeros

    def grain(self, out: TensorSpec, x: TensorSpec, w: TensorSpec, *_: TensorSpec) -> Shape:
        return self.plain.grain(out, x, w)

    def flops(self, out: TensorSpec, x: TensorSpec, w: TensorSpec, *_: TensorSpec) -> float:
        return self.plain.flops(out, x, w)

    def temporaries(self, out: TensorSpec, x: TensorSpec, w: TensorSpec, *_: TensorSpec) -> int:
        wide = _typed(FLOAT64, out, x, w)
        return sum(spec.nbytes for spec in wide) + wide[0].nbytes + self.plain.temporaries(*wide)

    def compute(self, out: Tile, x: Tile, w: Tile, x_zero: Tile, w_zero: Tile) -> None:
        """BLAS does the work, in a float type that holds every partial sum exactly."""
        is_short = self.terms(TensorSpec(w.whole, INT8)) <= FLOAT32_TERMS
        wide = FLOAT32 if is_short else FLOAT64
        cells, weights = (
            tile._replace(data=np.subtract(tile.data, zero.data, dtype=wide))
            for tile, zero in ((x, x_zero), (w, w_zero))
        )
        sums = np.empty(out.data.shape, wide)
        if isinstance(self.plain, Conv):
            self.plain.compute(out._replace(data=sums), cells, weights)
        else:
            np.matmul(cells.data, weights.data, out=sums)
        out.data[...] = sums if is_short else sums.astype(INT64)

    def describe(self, x: TensorSpec, w: TensorSpec, *_: TensorSpec) -> str:
        return self.plain.describe(x, w)


def _typed(dtype: DType, *specs: TensorSpec) -> list[TensorSpec]:
    return [spec._replace(dtype=dtype) for spec in specs]
