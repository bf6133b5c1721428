"""The operator for attention, whose scores are never stored."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tilert.dtypes import FLOAT32, FLOAT64
from tilert.jit.kernel import Launch
from tilert.kernels.instructions import Program
from tilert.kernels.native import functions
from tilert.kernels.native.attention import ScoreOperand, Zeroed
from tilert.kernels.native.attention_lanes import QUERY_BLOCK, QueryLanesKernel
from tilert.kernels.native.attention_rows import QueryRowKernel
from tilert.kernels.numpy import attention
from tilert.ops.base import WHOLE, Op, TensorSpec, broadcast_shapes, common_type, require
from tilert.ops.footprint import Follow, Footprint
from tilert.ops.matmul import summed_by_blas
from tilert.region import Shape, Tile

FEW_QUERIES = 4
"""Up to this many queries go one at a time, since a lane for each would leave most lanes idle."""
LONG_SUM = 1 << 16
"""Over more keys than this, the running sums are float64."""
SOFTMAX_EFFORT = 40
"""The operations for each score, beside its products. Most of them are those of exp."""


@dataclass(frozen=True)
class Attention(Op):
    """Computes softmax(program(queries @ keys.T, *operands)) @ values, in float32.

    Queries, keys and values are (..., rows, cells), and operands (..., queries, keys). All have one
    rank and broadcast, which is also how several query heads share their keys.

    A NaN or an infinity in a key or value that a mask hides may be left unread.
    """

    foldable: ClassVar[bool] = False

    program: Program = ()
    """Scales, biases and masks. Slot 0 is the product, and the operands follow."""
    zeroed: Zeroed = "none"

    def infer(
        self, queries: TensorSpec, keys: TensorSpec, values: TensorSpec, *operands: TensorSpec
    ) -> TensorSpec:
        inputs = queries, keys, values, *operands
        require(all(x.rank == queries.rank >= 2 and x.size for x in inputs), "its inputs clash")
        require(queries.shape[-1] == keys.shape[-1], "its queries and keys differ in length")
        require(keys.shape[-2] == values.shape[-2], "its keys and values do not pair up")
        require(common_type("f", queries, keys, values) == FLOAT32, "it takes float32")
        plane = queries.shape[-2], keys.shape[-2]
        fits = broadcast_shapes(plane, *(x.shape[-2:] for x in operands)) == plane
        require(fits, f"its masks do not stretch to {plane}")
        batch = broadcast_shapes(*(x.shape[:-2] for x in inputs))
        return TensorSpec((*batch, plane[0], values.shape[-1]), FLOAT32)

    def footprint(self, out: TensorSpec, *inputs: TensorSpec) -> tuple[Footprint, ...]:
        def reading(number: int, x: TensorSpec) -> Footprint:
            has_queries = number not in (1, 2) and x.shape[-2] == out.shape[-2]
            rows = Follow(out.rank - 2) if has_queries else None
            return Footprint([*Footprint.broadcast(x.shape[:-2], out.shape[:-2]), rows, None])

        return tuple(reading(number, x) for number, x in enumerate(inputs))

    def grain(self, out: TensorSpec, *_: TensorSpec) -> Shape:
        """A whole register tile of queries, so that no lane is idle."""
        return (*[1] * (out.rank - 2), QUERY_BLOCK, WHOLE)

    def flops(
        self, out: TensorSpec, queries: TensorSpec, keys: TensorSpec, *_: TensorSpec
    ) -> float:
        return 2 * keys.shape[-2] * (keys.shape[-1] / out.shape[-1] + 1)

    def effort(
        self, out: TensorSpec, queries: TensorSpec, keys: TensorSpec, *_: TensorSpec
    ) -> float:
        each = SOFTMAX_EFFORT + 2 * len(self.program)
        return self.flops(out, queries, keys) + each * keys.shape[-2] / out.shape[-1]

    def temporaries(
        self, out: TensorSpec, queries: TensorSpec, keys: TensorSpec, *_: TensorSpec
    ) -> int:
        scores = out.size // out.shape[-1] * min(keys.shape[-2], attention.KEY_BLOCK)
        each = 12 + sum(step.dtype.itemsize for step in self.program)
        copies = queries.nbytes + attention.KEY_BLOCK * 4 * (keys.shape[-1] + out.shape[-1])
        return scores * each + 5 * out.nbytes + copies

    def machine_dependence(self, out: TensorSpec, *_: TensorSpec) -> str | None:
        return summed_by_blas(out)

    def compute(self, out: Tile, *inputs: Tile) -> None:
        sums, weights = attention.sums(out.data.shape, self.program, *(x.data for x in inputs))
        out.data[...] = sums / weights
        if self.zeroed != "none":
            is_kept = weights > 0 if self.zeroed == "undefined" else weights != 0
            np.copyto(out.data, 0, where=~is_kept)

    def native(
        self,
        out: TensorSpec,
        queries: TensorSpec,
        keys: TensorSpec,
        values: TensorSpec,
        *operands: TensorSpec,
    ) -> Launch | None:
        if not functions.supports(self.program, [FLOAT32, *(x.dtype for x in operands)]):
            return None
        kinds = tuple(ScoreOperand(x.dtype, x.shape[-2] > 1, x.shape[-1] > 1) for x in operands)
        kernel = (QueryRowKernel if out.shape[-2] <= FEW_QUERIES else QueryLanesKernel)(
            out.rank,
            int(keys.shape[-1]),
            int(values.shape[-1]),
            self.program,
            kinds,
            self.zeroed,
            skips=any(x.per_key for x in kinds) and self._hides_whatever_the_product(kinds),
            sums=FLOAT64 if keys.shape[-2] > LONG_SUM else FLOAT32,
        )
        return Launch(kernel, (), kernel.workspace_bytes)

    def describe(self, queries: TensorSpec, keys: TensorSpec, *_: TensorSpec) -> str:
        return f"{queries.shape[-2]} queries, {keys.shape[-2]} keys"

    def _hides_whatever_the_product(self, operands: tuple[ScoreOperand, ...]) -> bool:
        """Whether a key that the program hides at a product of 0 is hidden at any other too.

        That holds if the product is only scaled, squashed, added to, and replaced by masks.
        """
        varies = [True, *[False] * len(operands)]
        for function, slots, _ in self.program:
            first, *others = (varies[slot] for slot in slots)
            if first or any(others):
                is_sound = {
                    "where": not first,
                    "subtract": not any(others),
                    "divide": not any(others),
                }.get(function, function in ("add", "multiply", "tanh", "cast"))
                if not is_sound:
                    return False
            varies.append(first or any(others))
        return True
