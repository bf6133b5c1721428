"""Makes the Contraction for a convolution or a matrix product, of floats or of integers."""

from math import gcd
from typing import NamedTuple

from tilert.dtypes import INT32
from tilert.graph.core import Value, constant_like
from tilert.jit.dots import FMA, Dot
from tilert.jit.isa import Isa
from tilert.kernels.native.addresses import FILLER_UNIT
from tilert.kernels.window import Slide
from tilert.lowering import compose
from tilert.lowering.padding import pad_axis
from tilert.ops.base import replace_at
from tilert.ops.packed import THIN_DEPTH, Contraction
from tilert.ops.resampling import Pad
from tilert.ops.windowed import Conv
from tilert.passes.packing.layouts import own_batch, packed_columns, packed_filters, tile_for
from tilert.region import Shape, round_up


class Operands(NamedTuple):
    """An input and weights in the types that `dot` reads. A zero point of None is 0."""

    x: Value
    w: Value
    dot: Dot = FMA
    x_zero: Value | None = None
    w_zero: Value | None = None
    """The weights' zero points, as int32 and with the weights' rank."""

    @property
    def fill(self) -> Value:
        return constant_like(self.x, 0) if self.x_zero is None else self.x_zero

    def lengthened(self, axis: int, size: int) -> "Operands":
        """Pads a summed axis of the weights with cells that stand for 0."""
        w = self.w
        if (added := size - w.shape[axis]) == 0:
            return self
        zero = constant_like(w, 0) if self.w_zero is None else compose.cast(self.w_zero, w.dtype)
        padding = compose.expand(zero, replace_at(w.shape, axis % w.rank, added))
        return self._replace(w=compose.concat([w, padding], axis))

    def deepened(self, axis: int, groups: int = 1) -> "Operands":
        """Pads each group's input channels, on `axis` of the weights, to whole instructions."""
        *pixels, channels = self.x.shape
        if not (added := -(depth := channels // groups) % self.dot.terms):
            return self
        x = compose.reshape(self.x, (*pixels, groups, depth)) if groups > 1 else self.x
        x = pad_axis(x, -1, 0, added, self.fill)
        x = compose.reshape(x, (*pixels, groups * (depth + added)))
        return self.lengthened(axis, depth + added)._replace(x=x)

    def corrections(self, summed: Shape) -> Value | None:
        """The table of `kernels/native/zero_points.py`, with its rows on the first summed axis."""
        if self.x_zero is None and self.w_zero is None:
            return None
        steps = compose.cast(self.w, INT32)
        if self.w_zero is None:
            return compose.reduce(steps, "sum", summed)
        sums = compose.reduce(steps - self.w_zero, "sum", summed)
        return compose.concat([sums, compose.expand(self.w_zero, sums.shape)], summed[0])


def convolution(op: Conv, isa: Isa, operands: Operands) -> Value:
    channels, depth, dot = operands.w.shape[0], operands.w.shape[-1], operands.dot
    tile = tile_for(isa, int(channels // op.groups), dot)
    window = () if all(slide == Slide() for slide in op.window) else op.window
    *outer, row = op.window
    size = (
        round_up(row.size, dot.terms // gcd(int(depth), dot.terms)) if dot.terms > 1 else row.size
    )
    is_thin = op.groups == row.dilation == 1 < row.size and depth <= THIN_DEPTH
    if merged := is_thin and size * depth <= FILLER_UNIT:
        # So few channels make the inner loop too short. In a dense copy of the input with its
        # padding written out, a row of the window lies end to end, and can be one loop.
        x, sides = operands.x, (row.before, row.after + size - row.size)
        x = x.graph.add(Pad((*[(0, 0)] * (x.rank - 2), sides, (0, 0))), x, operands.fill)
        operands = operands.lengthened(-2, size)._replace(x=x)
        window = (*outer, row._replace(size=size, before=0, after=0))
    else:
        operands = operands.deepened(-1, op.groups)
    inputs = [operands.x, packed_filters(operands.w, op.groups, tile.width, dot.terms)]
    if (table := operands.corrections(tuple(range(1, operands.w.rank)))) is not None:
        inputs += operands.fill, packed_filters(table, op.groups, tile.width)
    return operands.x.graph.add(
        Contraction(tile, window, channels, op.groups, merged, dot), *inputs
    )


def matrix_product(isa: Isa, operands: Operands) -> Value:
    x, w, dot, *_ = operands = operands.deepened(-2)
    rank, tile = max(x.rank, w.rank), tile_for(isa, w.shape[-1], dot)
    batch = own_batch(w.shape, rank)

    def packed(matrix: Value, terms: int = 1) -> Value:
        return packed_columns(compose.reshape(matrix, batch + matrix.shape[-2:]), tile.width, terms)

    inputs = [compose.with_rank(x, rank), packed(w, dot.terms)]
    if (table := operands.corrections((w.rank - 2,))) is not None:
        inputs += operands.fill, packed(table)
    return x.graph.add(Contraction(tile, (), w.shape[-1], dot=dot), *inputs)
