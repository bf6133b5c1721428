"""Kernels that resize, pad, and trade channels for pixels."""

from dataclasses import dataclass
from functools import reduce
from operator import and_

from tilert.dtypes import FLOAT32, INT64
from tilert.jit.ir_builder import IrBuilder, TensorArgument
from tilert.jit.values import Number
from tilert.kernels.native.movers import SameTypeKernel, copy_row, unmasked


@dataclass(frozen=True)
class ResampleKernel(SameTypeKernel):
    """Resamples one axis, by a table that names the input cells of each output.

    If `weighted`, a second table holds their weights, and an output is the weighted sum.
    """

    axis: int
    weighted: bool

    def emit(self, k: IrBuilder) -> None:
        out, x = k.tensor(self.dtype, self.rank), k.tensor(self.dtype, self.rank)
        table = k.tensor(INT64, 2)
        weights = k.tensor(FLOAT32, 2) if self.weighted else None
        axis, is_last = self.axis, self.axis == self.rank - 1
        with k.loops(out.sizes if is_last else out.sizes[:-1]) as index:
            target, taps = out.at(index), table.at([index[axis]])
            source = x.at([-x.origin[n] if n == axis else at for n, at in enumerate(index)])
            if weights is None:
                nearest = source + taps[0] * x.strides[axis]
                if is_last:
                    target.store(nearest.load())
                else:
                    copy_row(k, target, nearest, out.sizes[-1])
                return
            factors = weights.at([index[axis]])
            for cell, lanes in [(k.lift(0), 0)] if is_last else unmasked(k, out.sizes[-1], k.lanes):
                total = k.variable(k.constant(0, FLOAT32, lanes))
                with k.loop(table.sizes[1]) as tap:
                    value = (source + (taps[tap] * x.strides[axis] + cell)).load(lanes)
                    total.value = value.fma(factors[tap], total.value)
                (target + cell).store(total.value)


@dataclass(frozen=True)
class ShuffleKernel(SameTypeKernel):
    """Depth-to-space if `widens`, and else space-to-depth, on channels-last tensors.

    Each pixel of the deep tensor holds a block of pixels of the wide one. The parameters are the
    block's sizes.
    """

    widens: bool
    interleaved: bool
    """Whether deep channels are ordered as (channel, place in the block), not the reverse."""

    def emit(self, k: IrBuilder) -> None:
        block = k.parameters(self.rank - 2)
        out, x = k.tensor(self.dtype, self.rank), k.tensor(self.dtype, self.rank)
        deep, wide = (x, out) if self.widens else (out, x)
        channels, places = wide.sizes[-1], deep.sizes[-1] // wide.sizes[-1]
        # Where the wide pixels lie end to end, one copy moves a whole row of a block.
        is_dense = wide.strides[-2].equals(channels)
        together = 1 if self.interleaved else is_dense.choose(block[-1], 1)
        # The loop along a row of pixels is the long one, so it goes inside those over the block.
        with (
            k.loops(deep.sizes[:-2]) as outer,
            k.loops(block[:-1]) as rows,
            k.loop(block[-1], step=together) as last,
        ):
            number, place = k.lift(0), [*rows, last]
            for at, size in zip(place, block, strict=True):
                number = number * size + at
            with k.loop(deep.sizes[-2]) as column:
                image, *pixel = *outer, column
                spread = wide.at(
                    [image, *(p * n + at for p, n, at in zip(pixel, block, place, strict=True))]
                )
                if not self.interleaved:
                    packed = deep.at([image, *pixel]) + number * channels
                    ends = spread, packed
                    copy_row(k, ends[not self.widens], ends[self.widens], channels * together)
                    return
                with k.loop(channels) as channel:
                    ends = spread + channel, deep.at([image, *pixel]) + (channel * places + number)
                    ends[not self.widens].store(ends[self.widens].load())


@dataclass(frozen=True)
class PadKernel(SameTypeKernel):
    """Pads with one value. Its parameters are the cells added before the input on each axis."""

    def emit(self, k: IrBuilder) -> None:
        before = k.parameters(self.rank)
        out, x = k.tensor(self.dtype, self.rank), k.tensor(self.dtype, self.rank)
        fill = k.tensor(self.dtype, 0)  # Only the fill's address is read, so any rank will do.
        shifts = [out.origin[n] - before[n] - x.origin[n] for n in range(self.rank)]
        if self.rank > 1:
            out, x = self._joined(k, out, x, shifts)
        width, value = out.sizes[-1], fill.data.load()
        with k.loops(out.sizes[:-1]) as index:
            target, source = out.at(index), [at + n for at, n in zip(index, shifts, strict=False)]
            tests = (at.within(size) for at, size in zip(source, x.sizes, strict=False))
            inside = reduce(and_, tests, x.sizes[-1] > 0)
            start, count = inside.choose(-shifts[-1], 0), inside.choose(x.sizes[-1], 0)
            copy_row(k, target + start, x.at(source), count)
            margins: list[tuple[Number | int, Number]] = [
                (0, start),
                (start + count, width - start - count),
            ]
            for first, length in margins:
                for cell, lanes in unmasked(k, length, k.lanes):
                    (target + first + cell).store(value.splat(lanes))

    @staticmethod
    def _joined(
        k: IrBuilder, out: TensorArgument, x: TensorArgument, shifts: list[Number]
    ) -> list[TensorArgument]:
        """Merges the last two axes of both tiles if their pixels are whole and lie end to end.

        The copies then run along a row of pixels, not along a few channels. `shifts` is updated to
        match.
        """
        cells, one = out.sizes[-1], k.lift(1)
        join = (
            x.sizes[-1].equals(cells) & out.strides[-2].equals(cells) & x.strides[-2].equals(cells)
        )
        pixel_shift = join.choose(k.lift(0), shifts[-2])
        shifts[-2:] = pixel_shift, join.choose(shifts[-2] * cells, shifts[-1])
        joined = []
        for tensor in (out, x):
            *outer, pixels, size = tensor.sizes
            sizes = [*outer, join.choose(one, pixels), join.choose(pixels * size, size)]
            joined.append(tensor._replace(sizes=sizes))
        return joined
