"""Kernels for reductions, softmax and layer norm.

The order in which they sum never depends on the tile.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from tilert.dtypes import FLOAT32, FLOAT64, DType
from tilert.jit.ir_builder import IrBuilder
from tilert.jit.kernel import Kernel
from tilert.jit.values import Number, Pointer
from tilert.kernels.native.epilogue import EpilogueWriter, WithEpilogue
from tilert.kernels.native.functions import COMBINERS, IDENTITIES, exp
from tilert.region import Shape

SUM_LANES = 16
"""The cells that are summed side by side, whatever the instruction set.

They are a cache line of float32, and enough independent sums to keep the adders busy.
"""


def reduce_lanes(vector: Number, combiner: str) -> Number:
    """Combines the lanes of a vector into one scalar, by halving it again and again."""
    while vector.lanes > 1:
        half = vector.lanes // 2
        low, high = vector.shuffled([*range(half)]), vector.shuffled([*range(half, 2 * half)])
        vector = COMBINERS[combiner](low, high)
    return vector.lane(0)


@dataclass(frozen=True)
class ReduceKernel(Kernel):
    """Combines each block of the input into one output cell. Sums are taken in float64.

    Its parameters are a divisor for the result, and the block's size on each of `axes`.
    """

    combiner: str
    rank: int
    axes: Shape
    source: DType
    result: DType

    def emit(self, k: IrBuilder) -> None:
        divisor, *sizes = k.parameters(1 + len(self.axes))
        blocks = dict(zip(self.axes, sizes, strict=True))
        out, x = k.tensor(self.result, self.rank), k.tensor(self.source, self.rank)
        wide = FLOAT64 if self.combiner == "sum" else self.source
        identity, combine = IDENTITIES[self.combiner], COMBINERS[self.combiner]
        last = self.rank - 1

        def finish(total: Number) -> Number:
            return (total / divisor.to(wide) if self.combiner == "sum" else total).to(self.result)

        with k.loops(out.sizes if last in blocks else out.sizes[:-1]) as index:
            corner = [at * blocks.get(axis, 1) for axis, at in enumerate(index)]
            extents = {a: (x.sizes[a] - corner[a]).at_most(size) for a, size in blocks.items()}
            width = extents.pop(last, None)
            first = x.at(corner)

            def accumulate(cell: Number | int, mask: Number | None) -> Number:
                total = k.variable(k.constant(identity, wide, SUM_LANES))
                with k.loops(list(extents.values())) as steps:
                    row = first + cell
                    for axis, step in zip(extents, steps, strict=True):
                        row += step * x.strides[axis]
                    for at, part in k.vectors(width, SUM_LANES) if width else [(k.lift(0), mask)]:
                        cells = (row + at).load(SUM_LANES, part, identity)
                        total.value = combine(total.value, cells.to(wide))
                return total.value

            if width:
                out.at(index).store(finish(reduce_lanes(accumulate(0, None), self.combiner)))
            else:
                for cell, mask in k.vectors(out.sizes[-1], SUM_LANES):
                    (out.at(index) + cell).store(finish(accumulate(cell, mask)), mask)


@dataclass(frozen=True)
class SoftmaxKernel(Kernel):
    """Softmax of float32 along the last axis, in three passes: maximum, exp and sum, scale."""

    rank: int

    def emit(self, k: IrBuilder) -> None:
        out, x, lanes = k.tensor(FLOAT32, self.rank), k.tensor(FLOAT32, self.rank), k.lanes
        with k.loops(out.sizes[:-1]) as index:
            source, target, width = x.at(index), out.at(index), out.sizes[-1]
            peaks = k.variable(k.constant(-inf, FLOAT32, lanes))
            for cell, mask in k.vectors(width, lanes):
                peaks.value = peaks.value.at_least((source + cell).load(lanes, mask, -inf))
            peak = reduce_lanes(peaks.value, "max")
            totals = k.variable(k.constant(0, FLOAT64, lanes))
            for cell, mask in k.vectors(width, lanes):
                powers = exp((source + cell).load(lanes, mask, -inf) - peak)
                totals.value += powers.to(FLOAT64)
                (target + cell).store(powers, mask)
            scale = (1 / reduce_lanes(totals.value, "sum")).to(FLOAT32)
            for cell, mask in k.vectors(width, lanes):
                (target + cell).store((target + cell).load(lanes, mask) * scale, mask)


@dataclass(frozen=True)
class LayerNormKernel(WithEpilogue):
    """Computes (x - mean) / sqrt(variance + epsilon) along the last axis.

    Its one parameter holds the bits of epsilon as a float64.
    """

    rank: int

    def emit(self, k: IrBuilder) -> None:
        (epsilon,), lanes = k.parameters(1), k.lanes
        out, x = k.tensor(self.epilogue.dtype, self.rank), k.tensor(FLOAT32, self.rank)
        writer = EpilogueWriter(k, self.epilogue, out)
        result, width = k.buffer(FLOAT32, lanes), x.sizes[-1]

        def mean(row: Pointer, term: Callable[[Number], Number]) -> Number:
            total = k.variable(k.constant(0, FLOAT64, SUM_LANES))
            for cell, mask in k.vectors(width, SUM_LANES):
                terms = term((row + cell).load(SUM_LANES, mask).to(FLOAT64))
                total.value += terms if mask is None else mask.choose(terms, 0)
            return reduce_lanes(total.value, "sum") / width.to(FLOAT64)

        with k.loops(out.sizes[:-1]) as index:
            row = x.at(index)
            centre = mean(row, lambda cells: cells)
            variance = mean(row, lambda cells: (cells - centre) * (cells - centre))
            scale = (1 / (variance + epsilon.bits_as(FLOAT64)).intrinsic("sqrt")).to(FLOAT32)
            rows = writer.rows_at(index)
            for cell, mask in k.vectors(width, lanes):
                result.store(((row + cell).load(lanes, mask) - centre.to(FLOAT32)) * scale)
                writer.for_channels(cell, [mask], lanes)(result, rows)
