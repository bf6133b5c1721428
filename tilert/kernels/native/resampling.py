"""Kernels that change the size of an image."""

from dataclasses import dataclass
from functools import reduce
from operator import and_

from tilert.dtypes import FLOAT32, INT64
from tilert.jit.ir_builder import IrBuilder, TensorArgument
from tilert.jit.values import Number
from tilert.kernels.native.movers import SameTypeKernel, copy_row, unmasked


@dataclass(frozen=True)
class ResampleKernel(SameTypeKernel):
    """Along one axis, reads the cells that a table names. With weights too, sums their products."""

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
    """Between a deep tensor and a wide one, channels-last. The block's sizes are its parameters."""

    widens: bool
    interleaved: bool
    """Whether the deep channels count as (channel, place), not (place, channel)."""

    def emit(self, k: IrBuilder) -> None:
        block = k.parameters(self.rank - 2)
        out, x = k.tensor(self.dtype, self.rank), k.tensor(self.dtype, self.rank)
        deep, wide = (x, out) if self.widens else (out, x)
        channels, places = wide.sizes[-1], deep.sizes[-1] // wide.sizes[-1]
        # The innermost loop over pixels is the long one, so the places go outside it.
        with k.loops(deep.sizes[:-2]) as outer, k.loops(block) as place:
            number = k.lift(0)
            for at, size in zip(place, block, strict=True):
                number = number * size + at
            with k.loop(deep.sizes[-2]) as column:
                image, *pixel = *outer, column
                spread = wide.at(
                    [image, *(p * n + at for p, n, at in zip(pixel, block, place, strict=True))]
                )
                if not self.interleaved:
                    packed = deep.at([image, *pixel]) + number * channels
                    copy_row(k, *((spread, packed) if self.widens else (packed, spread)), channels)
                    return
                with k.loop(channels) as channel:
                    ends = spread + channel, deep.at([image, *pixel]) + (channel * places + number)
                    ends[not self.widens].store(ends[self.widens].load())


@dataclass(frozen=True)
class PadKernel(SameTypeKernel):
    """Pads with one value. Its parameters are the cells added before each axis."""

    def emit(self, k: IrBuilder) -> None:
        before = k.parameters(self.rank)
        out, x = k.tensor(self.dtype, self.rank), k.tensor(self.dtype, self.rank)
        fill = k.tensor(self.dtype, 0)  # Only its address is read, whatever its true rank.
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
        """Where whole pixels lie end to end, a row of them counts as one. Updates `shifts`."""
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
