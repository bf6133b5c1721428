"""Reads packed weights that are narrower than float32, and widens them in registers.

Weights of 4 bits lie two to a byte, with the earlier row in the low bits, and those of 2 bits four.
Integers come with a table of scales and maybe one of zero points, both as (*batch, channel block,
group of rows, channels of the block). A weight is (integer - zero point) * scale, with the very
bits that dequantising it beforehand would give.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilert.dtypes import FLOAT32, INT32, UINT8, DType, kind
from tilert.jit.dots import Dot
from tilert.jit.ir_builder import IrBuilder, TensorArgument
from tilert.jit.isa import LINE_BYTES
from tilert.jit.values import Number, Pointer
from tilert.kernels.native.register_tiles import RegisterTile

PREFETCH_BYTES = 1024
"""How far ahead a stream of weights is fetched into the first-level cache."""


class Storage(NamedTuple):
    """The form in which a kernel's weights lie in memory."""

    dtype: DType
    fields: int = 1
    """The weights in one byte."""
    has_zeros: bool = False

    def field(self, codes: Number, number: int) -> Number:
        """One of the weights in each of `codes`, which are bytes or have been widened from them."""
        if self.fields == 1:
            return codes
        bits = 8 // self.fields
        return (codes >> bits * number) & ((1 << bits) - 1)


def fetch_ahead(source: Pointer, cells: int) -> None:
    """Prefetches, for a stream that is about to read `cells` cells, as many that lie further on."""
    for byte in range(0, cells * source.dtype.itemsize, LINE_BYTES):
        (source.of(UINT8) + (PREFETCH_BYTES + byte)).prefetch()


class PackedWeights:
    """Reads a kernel's weights and tables. Without a `storage`, they are as `dot` takes them."""

    def __init__(
        self, k: IrBuilder, tile: RegisterTile, batch: int, dot: Dot, storage: Storage | None
    ) -> None:
        self._k, self._tile, self._dot, self._storage = k, tile, dot, storage
        self.codes = k.tensor(storage.dtype if storage else dot.weights, batch + 3)
        is_scaled = storage and kind(storage.dtype) != "f"
        self.scales = k.tensor(FLOAT32, batch + 3) if is_scaled else None
        self.zeros = k.tensor(storage.dtype, batch + 3) if storage and storage.has_zeros else None

    def parameters(self, table: TensorArgument | None, index: Sequence[Number]) -> list[Number]:
        """The vectors of one row of a table, as float32. There are none without a table."""
        lanes, width = self._tile.lanes, self._tile.width
        starts = [table.at(index) + first for first in range(0, width, lanes)] if table else []
        return [start.load(lanes).to(FLOAT32) for start in starts]

    def rows(self, blocks: Sequence[Sequence[Number]]) -> Iterator[tuple[Number, list[Number]]]:
        """Emits its body for each row of some channel blocks, which are read side by side.

        The body gets the row's first input channel, and the vectors of one block after another.
        Rows need not lie end to end: weights that a run computes may be a view of a plain matrix.
        """
        k, dot, storage, lanes = self._k, self._dot, self._storage, self._tile.lanes
        groups = self.scales.sizes[-2] if self.scales else k.lift(1)
        steps, cells = self.codes.sizes[-2] // groups, self._tile.width * dot.terms
        with k.loop(groups) as group:
            scales, zeros = (
                [vector for block in blocks for vector in self.parameters(table, [*block, group])]
                for table in (self.scales, self.zeros)
            )
            starts = [self.codes.at(block) for block in blocks]
            with k.loop((group + 1) * steps, start=group * steps) as step:
                sources = []
                for start in starts:
                    fetch_ahead(row := start + step * self.codes.strides[-2], cells)
                    sources += [row + first for first in range(0, cells, lanes * dot.terms)]
                if not storage:
                    yield step * dot.terms, [dot.load_weights(source, lanes) for source in sources]
                for field in range(storage.fields if storage else 0):
                    assert storage
                    vectors = [source.load(lanes) for source in sources]
                    if scales:
                        vectors = [storage.field(x.to(INT32), field) for x in vectors]
                    vectors = [x.to(FLOAT32) for x in vectors]
                    if zeros:
                        vectors = [x - zero for x, zero in zip(vectors, zeros, strict=True)]
                    if scales:
                        vectors = [x * scale for x, scale in zip(vectors, scales, strict=True)]
                    yield step * storage.fields + field, vectors
