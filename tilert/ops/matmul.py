"""The operator for matrix products."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tilert.dtypes import FLOAT64, kind, type_name
from tilert.kernels.numpy import portable
from tilert.ops.base import Op, TensorSpec, broadcast_shapes, common_type, require
from tilert.ops.footprint import Follow, Footprint
from tilert.region import Shape, Tile

BLOCK = 64
"""The rows and columns of the output blocks in which a float64 product is computed.

The order in which BLAS sums depends on the matrices' sizes and strides, and float64 has no native
kernel. Dense blocks of a fixed size give the same bits however the output is cut.
"""


@dataclass(frozen=True)
class MatMul(Op):
    """Multiplies the last two axes of its inputs. The axes before them broadcast."""

    takes_epilogue: ClassVar[bool] = True

    def infer(self, a: TensorSpec, b: TensorSpec) -> TensorSpec:
        require(min(a.rank, b.rank) >= 2, "its inputs need at least two axes")
        require(a.shape[-1] == b.shape[-2], f"{a.shape[-1]} columns meet {b.shape[-2]} rows")
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        return TensorSpec((*batch, a.shape[-2], b.shape[-1]), common_type("fiu", a, b))

    def footprint(self, out: TensorSpec, a: TensorSpec, b: TensorSpec) -> tuple[Footprint, ...]:
        batch = out.shape[:-2]
        return (
            Footprint([*Footprint.broadcast(a.shape[:-2], batch), Follow(out.rank - 2), None]),
            Footprint([*Footprint.broadcast(b.shape[:-2], batch), None, Follow(out.rank - 1)]),
        )

    def grain(self, out: TensorSpec, a: TensorSpec, b: TensorSpec) -> Shape:
        return (*[1] * (out.rank - 2), *[BLOCK if a.dtype == FLOAT64 else 1] * 2)

    def flops(self, out: TensorSpec, a: TensorSpec, b: TensorSpec) -> float:
        return 2 * a.shape[-1]

    def temporaries(self, out: TensorSpec, a: TensorSpec, b: TensorSpec) -> int:
        return out.nbytes + a.nbytes + (b.nbytes if a.dtype == FLOAT64 else 0)

    def compute(self, out: Tile, a: Tile, b: Tile) -> None:
        if a.data.dtype != FLOAT64:
            np.matmul(a.data, b.data, out=out.data)
            return
        rows, columns = (
            [slice(start, start + BLOCK) for start in range(0, size, BLOCK)]
            for size in out.data.shape[-2:]
        )
        left = [a.data[..., cut, :].copy() for cut in rows]
        for across in columns:
            right = b.data[..., across].copy()
            for down, block in zip(rows, left, strict=True):
                out.data[..., down, across] = block @ right

    def fold(self, out: Tile, a: Tile, b: Tile) -> None:
        portable.matmul(a.data, b.data, out.data)

    def machine_dependence(self, out: TensorSpec, *_: TensorSpec) -> str | None:
        return summed_by_blas(out)


def summed_by_blas(out: TensorSpec) -> str | None:
    """The `machine_dependence` of a product. Sums of integers are exact in any order."""
    return f"BLAS sums its {type_name(out.dtype)} products" if kind(out.dtype) == "f" else None
