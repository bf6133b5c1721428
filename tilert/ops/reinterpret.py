"""The operator that reads a tensor's bits as another type."""

from dataclasses import dataclass

from tilert.dtypes import DType, bit_width, kind, type_name
from tilert.ops.base import Op, TensorSpec, common_type, require
from tilert.ops.footprint import Footprint
from tilert.region import Shape, Tile


@dataclass(frozen=True)
class Reinterpret(Op):
    """Reads each cell of type `source` as a `target` of the same width: a bit cast."""

    source: DType
    target: DType

    def infer(self, x: TensorSpec) -> TensorSpec:
        common_type("fiub", x, x._replace(dtype=self.source))
        fits = kind(self.target) in "fiu" and bit_width(self.target) == bit_width(self.source)
        require(fits, f"its bits do not make a {type_name(self.target)}")
        return x._replace(dtype=self.target)

    def footprint(self, out: TensorSpec, x: TensorSpec) -> tuple[Footprint]:
        return (Footprint.aligned(x.rank),)

    def flops(self, out: TensorSpec, x: TensorSpec) -> float:
        return 0

    def compute(self, out: Tile, x: Tile) -> None:
        out.data[...] = x.data.view(self.target)

    def permuted(self, order: Shape) -> Op:
        return self
