"""The attention kernel for a few queries. `attention.py` explains the running softmax."""

from dataclasses import dataclass
from math import inf

from tilert.dtypes import FLOAT32
from tilert.jit.ir_builder import IrBuilder
from tilert.jit.isa import LINE_CELLS
from tilert.jit.values import Number, Pointer
from tilert.kernels.native import functions
from tilert.kernels.native.attention import (
    KEY_BLOCK,
    AttentionKernel,
    Head,
    RunningSoftmax,
    decay_and_add,
    is_hiding,
    shift_for,
)
from tilert.kernels.native.reductions import SUM_LANES, reduce_lanes
from tilert.kernels.native.shuffles import lane_sums
from tilert.region import round_up

VALUE_CELLS = 64
"""The cells of a row of values that are summed in registers at once."""


@dataclass(frozen=True)
class QueryRowKernel(AttentionKernel):
    """Attention for a query at a time, as in decoding. The lanes hold cells of a key, or keys."""

    @property
    def workspace_bytes(self) -> int:
        return self.sums.itemsize * round_up(self.value_depth, SUM_LANES)

    def emit(self, k: IrBuilder) -> None:
        lanes, weighted = SUM_LANES, k.workspace.of(self.sums)
        with self.heads(k) as head, k.loop(head.out.sizes[0]) as query:
            peak, weights = k.buffer(FLOAT32, 1), k.buffer(self.sums, 1)
            peak[0], weights[0] = -inf, 0
            with k.loop(self.value_depth, step=lanes) as cell:
                (weighted + cell).store(k.constant(0, self.sums, lanes))
            block = RunningSoftmax(head.queries.at([query]), peak, weights, weighted)
            with k.loop(head.keys.sizes[0], step=KEY_BLOCK) as key:
                self._add_keys(k, head, query, block, key)
            for cell, mask in k.fixed_vectors(self.value_depth, lanes):
                result = self.normalised((weighted + cell).load(lanes), weights[0])
                (head.out.at([query]) + cell).store(result, mask)

    def _add_keys(
        self, k: IrBuilder, head: Head, query: Number, block: RunningSoftmax, first_key: Number
    ) -> None:
        lanes, count = SUM_LANES, (head.keys.sizes[0] - first_key).at_most(KEY_BLOCK)
        old_peak, scores = block.peaks[0], k.buffer(FLOAT32, KEY_BLOCK)
        zeros = k.constant(0, FLOAT32, lanes)

        def score(products: Number, key: Number) -> Number:
            """The scores of the keys from `key` on. Past the last, they are minus infinity."""
            mask = k.mask(count - key, lanes)
            operands = [
                (x.at([query]) + first_key + key).load(lanes, mask) if per_key else x.at([query])[0]
                for (_, _, per_key), x in zip(self.operands, head.operands, strict=True)
            ]
            return mask.choose(self.score(products, operands), -inf)

        def hides(key: Number) -> Number:
            return is_hiding(score(zeros, key), old_peak)

        passes = self.hidden(k, count, lanes, lanes, hides)
        with k.when(~passes.all()):
            peaks, partial = k.variable(old_peak.splat(lanes)), k.buffer(FLOAT32, lanes * lanes)
            with k.loop(count, step=lanes) as key:
                with k.loop(lanes) as n:
                    row = head.keys.at([first_key + (key + n).at_most(count - 1)])
                    _prefetch(k, head.values.at([first_key + key + n]), self.value_depth)
                    total = k.variable(zeros)
                    for cell, mask in k.fixed_vectors(self.depth, lanes):
                        a, b = ((x + cell).load(lanes, mask) for x in (block.queries, row))
                        total.value = a.fma(b, total.value)
                    (partial + n * lanes).store(total.value)
                products = lane_sums([(partial + n * lanes).load(lanes) for n in range(lanes)])
                (scores + key).store(found := score(products, key))
                peaks.value = peaks.value.at_least(found)
            block.peaks[0] = peak = reduce_lanes(peaks.value, "max")
            shift, total = shift_for(peak), k.variable(zeros)
            with k.loop(count, step=lanes) as key:
                (scores + key).store(weight := functions.exp((scores + key).load(lanes) - shift))
                total.value += weight
            decay = functions.exp(old_peak - shift).to(self.sums)
            decay_and_add(block.weights, decay, reduce_lanes(total.value, "sum"))

            for cell, rest in k.fixed_vectors(self.value_depth, VALUE_CELLS):
                size = rest or VALUE_CELLS
                parts = {start: k.variable(zeros) for start in range(0, size, lanes)}
                with k.loop(count) as key:
                    row = head.values.at([first_key + key]) + cell
                    _prefetch(k, head.keys.at([first_key + key + KEY_BLOCK]) + cell, size)
                    for start, part in parts.items():
                        mask = size - start if size - start < lanes else None
                        part.value = (row + start).load(lanes, mask).fma(scores[key], part.value)
                for start, part in parts.items():
                    decay_and_add(block.weighted + cell + start, decay, part.value)


def _prefetch(k: IrBuilder, row: Pointer, cells: int) -> None:
    with k.loop(cells, step=LINE_CELLS) as cell:
        (row + cell).prefetch(2)
