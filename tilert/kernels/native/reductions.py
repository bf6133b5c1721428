"""Kernels for reductions, running sums, softmax and layer norm.

The order in which they sum never depends on the tile, or on the instruction set.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import inf

from tilert.dtypes import FLOAT32, FLOAT64, INT64, DType, extremes
from tilert.jit.ir_builder import IrBuilder
from tilert.jit.kernel import Kernel
from tilert.jit.values import Mask, Number, Pointer
from tilert.kernels.native.epilogue import EpilogueWriter, WithEpilogue
from tilert.kernels.native.functions import COMBINERS, FUNCTIONS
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


def _sum_type(dtype: DType) -> DType:
    return FLOAT64 if dtype.kind == "f" else INT64


@dataclass(frozen=True)
class ReduceKernel(Kernel):
    """Combines each block of the input into one output cell. Sums are taken in 64 bits.

    Its parameters are a divisor for a sum of floats, and the block's size on each of `axes`.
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
        wide = _sum_type(self.source) if self.combiner == "sum" else self.source
        lowest, highest = extremes(self.source)
        identity = {"sum": 0, "max": lowest, "min": highest}[self.combiner]
        combine = COMBINERS[self.combiner]
        last, is_divided = self.rank - 1, self.combiner == "sum" and wide == FLOAT64

        def finish(total: Number) -> Number:
            return (total / divisor.to(wide) if is_divided else total).to(self.result)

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
class RunningSumKernel(Kernel):
    """Running sums along `axis`, taken in 64 bits."""

    dtype: DType
    rank: int
    axis: int
    exclusive: bool
    reverse: bool

    def emit(self, k: IrBuilder) -> None:
        out, x = k.tensor(self.dtype, self.rank), k.tensor(self.dtype, self.rank)
        axis, wide, is_last = self.axis, _sum_type(self.dtype), self.axis == self.rank - 1
        outer = [1 if n in (axis, self.rank - 1) else size for n, size in enumerate(out.sizes)]
        lanes = 0 if is_last else SUM_LANES
        with k.loops(outer) as index:
            for cell, mask in [(k.lift(0), None)] if is_last else k.vectors(out.sizes[-1], lanes):
                total, at = k.variable(k.constant(0, wide, lanes)), [*index[:-1], cell]
                with k.loop(out.sizes[axis]) as step:
                    at[axis] = out.sizes[axis] - 1 - step if self.reverse else step
                    before = total.value
                    total.value = after = before + x.at(at).load(lanes, mask).to(wide)
                    out.at(at).store((before if self.exclusive else after).to(self.dtype), mask)


@dataclass(frozen=True)
class SoftmaxKernel(Kernel):
    """Softmax along `axis`, in three passes: maximum, exp and sum, scale.

    Along the last axis the lanes share one row. Along any other, each lane has a row of its own.
    """

    dtype: DType
    rank: int
    axis: int

    def emit(self, k: IrBuilder) -> None:
        out, x = k.tensor(self.dtype, self.rank), k.tensor(self.dtype, self.rank)
        axis, lanes, is_last = self.axis, SUM_LANES, self.axis == self.rank - 1

        def normalise(source: Pointer, target: Pointer, own_mask: Mask) -> None:
            def vectors() -> Iterator[tuple[Pointer, Pointer, Mask]]:
                if is_last:
                    for cell, mask in k.vectors(out.sizes[-1], lanes):
                        yield source + cell, target + cell, mask
                else:
                    with k.loop(out.sizes[axis]) as n:
                        yield source + n * x.strides[axis], target + n * out.strides[axis], own_mask

            peaks = k.variable(k.constant(-inf, self.dtype, lanes))
            for cells, _, mask in vectors():
                peaks.value = peaks.value.at_least(cells.load(lanes, mask, -inf))
            peak = reduce_lanes(peaks.value, "max") if is_last else peaks.value
            totals = k.variable(k.constant(0, FLOAT64, lanes))
            for cells, results, mask in vectors():
                powers = FUNCTIONS["exp"](cells.load(lanes, mask, -inf) - peak)
                totals.value += powers.to(FLOAT64)
                results.store(powers, mask)
            total = reduce_lanes(totals.value, "sum") if is_last else totals.value
            scale = (1 / total).to(self.dtype)
            for _, results, mask in vectors():
                results.store(results.load(lanes, mask) * scale, mask)

        with k.loops([1 if n == axis else size for n, size in enumerate(out.sizes[:-1])]) as index:
            for cell, mask in [(k.lift(0), None)] if is_last else k.vectors(out.sizes[-1], lanes):
                normalise(x.at(index) + cell, out.at(index) + cell, mask)


@dataclass(frozen=True)
class LayerNormKernel(WithEpilogue):
    """Computes (x - mean) / sqrt(variance + epsilon) along the last axis.

    Its one parameter holds the bits of epsilon as a float64.
    """

    rank: int

    def emit(self, k: IrBuilder) -> None:
        (epsilon,), lanes = k.parameters(1), k.lanes
        out, x = k.tensor(self.epilogue.stored_type(), self.rank), k.tensor(FLOAT32, self.rank)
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
