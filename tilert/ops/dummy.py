"""A placeholder operator, which has a shape and computes nothing."""

from dataclasses import dataclass
from typing import ClassVar

from tilert.dtypes import zero_of
from tilert.ops.base import Op, TensorSpec, require
from tilert.ops.footprint import Footprint
from tilert.region import Tile


@dataclass(frozen=True)
class Dummy(Op):
    """Gives zeros, or empty strings. It runs after its inputs, but reads nothing of them."""

    foldable: ClassVar[bool] = False

    spec: TensorSpec
    stands_for: str = ""
    """The name of the unknown operator that it replaces, if any.

    A run refuses to give an output that depends on such a stand-in.
    """

    def infer(self, *inputs: TensorSpec) -> TensorSpec:
        require(min(self.spec.shape, default=0) >= 0, f"{self.spec.shape} is not a shape")
        return self.spec

    def footprint(self, out: TensorSpec, *inputs: TensorSpec) -> tuple[Footprint, ...]:
        return tuple(Footprint.nothing(x.rank, out.rank) for x in inputs)

    def flops(self, out: TensorSpec, *inputs: TensorSpec) -> float:
        return 0

    def compute(self, out: Tile, *inputs: Tile) -> None:
        out.data[...] = zero_of(self.spec.dtype)
