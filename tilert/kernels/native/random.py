"""The kernel that fills a tile with random numbers."""

from dataclasses import dataclass

import numpy as np

from tilert.dtypes import INT64, DType
from tilert.jit.ir_builder import IrBuilder
from tilert.jit.kernel import Kernel
from tilert.kernels.philox import WORD, Distribution, philox, sample


@dataclass(frozen=True)
class RandomKernel(Kernel):
    """The kernel of `ops.random.Random`.

    Its parameters are the stream, whether there is a seed to use in place of the key's, that seed,
    and the sizes of the whole output.
    """

    distribution: Distribution
    dtype: DType
    rank: int

    def emit(self, k: IrBuilder) -> None:
        (stream, has_seed, own_seed), sizes = k.parameters(3), k.parameters(self.rank)
        out, key = k.tensor(self.dtype, self.rank), k.tensor(INT64, 1)
        seed = has_seed.equals(0).choose(key.data[0], own_seed).bits_as(WORD)
        draw = (key.data[1] + stream).bits_as(WORD)
        digits = np.finfo(self.dtype).nmant + 1
        *outer, width = out.sizes
        with k.loops(outer) as index:
            first, start = k.lift(0), [*index, k.lift(0)]
            for size, origin, position in zip(sizes, out.origin, start, strict=True):
                first = first * size + origin + position
            # Every vector is masked, so that the long generator is emitted only once.
            with k.loop(width, step=k.lanes) as cell:
                numbers = (k.iota(k.lanes) + (first + cell)).bits_as(WORD)
                values = sample(self.distribution, digits, philox(seed, numbers, draw))
                (out.at(index) + cell).store(values.to(self.dtype), k.mask(width - cell, k.lanes))
