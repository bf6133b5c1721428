"""The sums with which an integer contraction starts, so that its loop need not subtract anything.

With zero points a and b, the sum of (x - a) * (w - b) over all terms is

    sum(x * w) - a * sum(w - b) - b * sum(x)

The loop adds up the first part. The second is the same for all pixels. The third needs a sum over
each pixel's window. A kernel's `corrections` counts the parts that it subtracts: 1 where b is known
to be 0, and none where a is too.
"""

from collections.abc import Sequence

from tilert.dtypes import INT32
from tilert.jit.dots import Dot
from tilert.jit.ir_builder import IrBuilder, Variable
from tilert.jit.values import Number, Pointer
from tilert.kernels.native.reductions import reduce_lanes
from tilert.kernels.native.register_tiles import RegisterTile


class ZeroPoints:
    """Reads two further inputs of a kernel: the input's zero point, and a table of int32.

    The table is (*batch, channel block, rows, channels of the block). Its first row holds
    sum(w - b), and its second, if there is one, holds b.
    """

    def __init__(
        self, k: IrBuilder, dot: Dot, tile: RegisterTile, batch: int, corrections: int
    ) -> None:
        self._tile, self._shifts_weights = tile, corrections > 1
        self.of_input = k.tensor(dot.cells, 0).data.load()
        self._table = k.tensor(INT32, batch + 3)
        self._prepared = k.buffer(INT32, 2 * tile.width)
        """For one block of channels, -a * sum(w - b) and then b."""

    def prepare(self, block: Sequence[Number]) -> None:
        """Emits the work that all pixels share for the block at this index of the table."""
        (lanes, width), row = (self._tile.lanes, self._tile.width), self._table.at(block)
        for first in range(0, width, lanes):
            (self._prepared + first).store((row + first).load(lanes) * -self.of_input.to(INT32))
            if self._shifts_weights:
                shifts = (row + self._table.strides[-2] + first).load(lanes)
                (self._prepared + width + first).store(shifts)

    def starts(self, cell_sums: Pointer, pixel: int) -> list[Number]:
        """The first value of each vector of a pixel's sums. `cell_sums` has each pixel's sum(x)."""
        lanes, width = self._tile.lanes, self._tile.width
        vectors = [self._prepared + first for first in range(0, width, lanes)]
        if not self._shifts_weights:
            return [vector.load(lanes) for vector in vectors]
        return [v.load(lanes) - (v + width).load(lanes) * cell_sums[pixel] for v in vectors]


class CellSum:
    """Adds up runs of the input's cells, as their dot product with ones."""

    def __init__(self, k: IrBuilder, dot: Dot) -> None:
        self._k, self._dot = k, dot
        self._lanes: Variable[Number] = k.variable(k.constant(0, INT32, k.lanes))

    def add(self, cells: Pointer, count: Number) -> None:
        """`count` is a multiple of the instruction's terms."""
        k, dot = self._k, self._dot
        width = k.lanes * dot.terms
        ones = k.constant(1, dot.weights if dot.cells.itemsize == 1 else dot.cells, width)
        # Masks are cheap only for cells of 32 bits, so the terms of a lane are loaded as one.
        source = cells if dot.terms == 1 else cells.of(INT32)
        for lane, mask in k.vectors(count // dot.terms, k.lanes):
            loaded = (source + lane).load(k.lanes, mask).bits_as(dot.cells)
            self._lanes.value = dot.apply(self._lanes.value, loaded, ones)

    @property
    def value(self) -> Number:
        return reduce_lanes(self._lanes.value, "sum")
