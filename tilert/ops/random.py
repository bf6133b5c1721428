"""The operator that makes random numbers, and the key that it makes them from."""

from dataclasses import dataclass

from tilert.dtypes import FLOAT32, FLOAT64, INT64
from tilert.jit.kernel import Launch
from tilert.kernels.native.random import RandomKernel
from tilert.kernels.numpy import random
from tilert.kernels.philox import Distribution
from tilert.ops.base import Op, TensorSpec, require
from tilert.ops.footprint import Footprint
from tilert.region import Tile

KEY = TensorSpec((2,), INT64)
"""A key is a seed and the number of a draw. `graph/draws.py` says how draws are numbered."""

EFFORTS = {"uniform": 150, "normal": 300, "gumbel": 300}
"""About how many operations on float32 take as long as one number of each distribution."""


@dataclass(frozen=True)
class Random(Op):
    """Random numbers, each a pure function of the key and of its cell's number in row-major order.

    Its one input is the key. The generator's key is the seed, and its counter is the cell's number
    beside the draw's number plus `stream`.
    """

    spec: TensorSpec
    distribution: Distribution
    stream: int
    """An int64 that tells this operator's numbers from those of others with the same key."""
    seed: int | None = None
    """An int64 that replaces the key's seed."""

    def infer(self, key: TensorSpec) -> TensorSpec:
        shape, dtype = self.spec
        require(key == KEY and shape and dtype in (FLOAT32, FLOAT64), f"it cannot make {self.spec}")
        return self.spec

    def footprint(self, out: TensorSpec, key: TensorSpec) -> tuple[Footprint]:
        return (Footprint.whole(key.rank),)

    def effort(self, out: TensorSpec, key: TensorSpec) -> float:
        return EFFORTS[self.distribution]

    def temporaries(self, out: TensorSpec, key: TensorSpec) -> int:
        return random.TEMPORARY_WORDS * INT64.itemsize * out.size

    def compute(self, out: Tile, key: Tile) -> None:
        seed, draw = key.data.tolist()
        seed = seed if self.seed is None else self.seed
        random.fill(out, self.spec.shape, self.distribution, seed, draw + self.stream)

    def native(self, out: TensorSpec, key: TensorSpec) -> Launch:
        parameters = self.stream, int(self.seed is not None), self.seed or 0, *out.shape
        return Launch(RandomKernel(self.distribution, out.dtype, out.rank), parameters)
