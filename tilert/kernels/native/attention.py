"""What the two attention kernels share: a softmax over the keys that never stores the scores.

Keys go in fixed blocks. For each query, a kernel keeps the largest score so far (the peak), the sum
of exp(score - peak), and the sum of the values weighted so. When a block raises the peak, both sums
are first multiplied by exp(old peak - new peak). With blocks of two keys:

    scores    values    peak    sum of weights          sum of weighted values
    1, 2      a, b      2       1/e + 1                 a/e + b
    0, 3      c, d      3       (1/e + 1)/e + 1/e³ + 1  (a/e + b)/e + c/e³ + d

The result is the last sum over the one before it. Keys and values need no transpose.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf
from typing import Literal, NamedTuple

from tilert.dtypes import BOOL, FLOAT32, DType
from tilert.jit.ir_builder import IrBuilder, TensorArgument
from tilert.jit.kernel import Kernel
from tilert.jit.values import Number, Pointer
from tilert.kernels.instructions import Program
from tilert.kernels.native import functions

Zeroed = Literal["none", "hidden", "undefined"]
"""Which queries give zeros in place of NaN: none, those whose scores are all minus infinity, or all
whose softmax is NaN."""

KEY_BLOCK = 96
"""The keys between two updates of the peak. Their scores fit in the first-level cache, and every
register tile and vector width divides this."""
HIDING_SCORE = -1e37
"""A mask that turns a score of 0 into this or less hides the key, as float32's least value does."""
VISIBLE_SCORE = -1e30
"""Beside a peak above this, a hidden key's weight is exactly 0."""


class ScoreOperand(NamedTuple):
    """A bias, a mask or a scale: whether it varies from query to query, and from key to key."""

    dtype: DType
    per_query: bool
    per_key: bool


class Head(NamedTuple):
    """The tensors of one attention head, each a matrix with a row for each query or key."""

    out: TensorArgument
    queries: TensorArgument
    keys: TensorArgument
    values: TensorArgument
    operands: list[TensorArgument]


@dataclass(frozen=True)
class AttentionKernel(Kernel):
    """Its tensors are the output, the queries, the keys, the values, and then each operand."""

    rank: int
    depth: int
    value_depth: int
    """The cells of a query or key, and those of a value."""
    program: Program
    """Turns a product, in slot 0, and the operands into a score."""
    operands: tuple[ScoreOperand, ...]
    zeroed: Zeroed
    skips: bool
    """Whether a query passes over a block of keys that are all hidden at a product of 0."""
    sums: DType
    """The type of the running sums."""

    @contextmanager
    def heads(self, k: IrBuilder) -> Iterator[Head]:
        """Emits a loop over the leading axes."""
        dtypes = [FLOAT32] * 4 + [operand.dtype for operand in self.operands]
        tensors = [k.tensor(dtype, self.rank) for dtype in dtypes]
        with k.loops(tensors[0].sizes[:-2]) as index:
            out, queries, keys, values, *operands = (
                TensorArgument(x.at(index), x.origin[-2:], x.sizes[-2:], x.strides[-2:])
                for x in tensors
            )
            yield Head(out, queries, keys, values, operands)

    def score(self, product: Number, operands: Sequence[Number]) -> Number:
        return functions.run(self.program, [product, *operands]).splat(product.lanes)

    def hidden(
        self, k: IrBuilder, count: Number, step: int, lanes: int, hides: Callable[[Number], Number]
    ) -> Number:
        """For each lane, whether `hides` holds at every `step`th key of a block."""
        is_hidden, key = k.variable(k.constant(self.skips, BOOL, lanes)), k.variable(k.lift(0))
        if self.skips:
            with k.repeat() as again:
                is_hidden.value &= hides(key.value)
                key.value += step
                again.append(~(~is_hidden.value).all() & (key.value < count))
        return is_hidden.value

    def normalised(self, weighted: Number, weights: Number) -> Number:
        result = (weighted / weights).to(FLOAT32)
        if self.zeroed == "none":
            return result
        is_kept = weights > 0 if self.zeroed == "undefined" else weights.differs(0)
        return is_kept.choose(result, 0)


def is_hiding(score: Number, peak: Number) -> Number:
    return score.equals(-inf) | ((score <= HIDING_SCORE) & (peak > VISIBLE_SCORE))


def shift_for(peak: Number) -> Number:
    """What is subtracted from the scores. It is 0 while all are minus infinity, to avoid NaN."""
    return peak.equals(-inf).choose(peak.like(0), peak)


class RunningSoftmax(NamedTuple):
    """Some queries, and their peaks and sums so far. They lie side by side in each array's rows."""

    queries: Pointer
    peaks: Pointer
    weights: Pointer
    weighted: Pointer


def decay_and_add(running: Pointer, decay: Number, part: Number) -> None:
    running.store(running.load(part.lanes).fma(decay, part.to(running.dtype)))
