"""The block of results that a kernel holds in registers."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

from tilert.dtypes import FLOAT32
from tilert.jit.ir_builder import IrBuilder, Variable
from tilert.jit.isa import Isa
from tilert.jit.values import Mask, Number, Pointer
from tilert.region import round_up

MAX_ROWS = 8
"""Each row needs a pointer, and x86 has few registers for those."""
SUMS_IN_FLIGHT = 8
"""Two multiply-add units, four cycles each: with fewer independent sums they stand idle."""


class PixelGroup(NamedTuple):
    """The pixels of one register tile."""

    first: Number
    size: Number
    is_short: Number
    """Whether `size` is below the tile's rows."""


class RegisterTile(NamedTuple):
    """`rows` pixels by `vectors` vectors of channels."""

    rows: int
    vectors: int
    lanes: int
    rest: int = 0
    """The channels of the last block, if that is not full."""

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @classmethod
    @lru_cache(maxsize=256)
    def best(cls, isa: Isa, channels: int) -> "RegisterTile":
        """The one that wastes the least on padded channels, on loads and on waiting."""

        def cost(tile: RegisterTile) -> tuple[float, int, int]:
            sums, loads = tile.rows * tile.vectors, tile.rows + tile.vectors
            slowdown = max(sums, loads, SUMS_IN_FLIGHT) / sums
            return round_up(channels, tile.width) * slowdown, -sums, -tile.rows

        # Besides the sums: a register for each vector of weights, and one for a broadcast pixel.
        widths = range(1, isa.max_vectors + 1)
        tiles = [cls(min(MAX_ROWS, (isa.registers - n - 1) // n), n, isa.lanes) for n in widths]
        best = min(tiles, key=cost)
        return best._replace(rest=channels % best.width)

    @contextmanager
    def groups(self, k: IrBuilder, count: Number) -> Iterator[PixelGroup]:
        """The last few are a row short, which wastes less than one that is nearly empty."""
        groups = k.ceil_div(count, self.rows)
        full = (count - groups * (self.rows - 1)).at_least(0)
        with k.loop(groups) as group:
            first, is_short = group * (self.rows - 1) + group.at_most(full), group >= full
            size = is_short.choose(k.lift(self.rows - 1), self.rows)
            yield PixelGroup(first, size.at_most(count - first), is_short)

    @contextmanager
    def sums(
        self, k: IrBuilder, target: Pointer, rows: int, start: float = 0
    ) -> Iterator[list[list[Variable[Number]]]]:
        """Accumulators, which are stored at `target` afterwards, row by row."""
        k.clobber_registers()
        initial = k.constant(start, FLOAT32, self.lanes)
        sums = [[k.variable(initial) for _ in range(self.vectors)] for _ in range(rows)]
        yield sums
        for number, total in enumerate(total for row in sums for total in row):
            (target + number * self.lanes).store(total.value)

    def masks(self, k: IrBuilder, channels: Number) -> Iterator[list[Mask]]:
        """Emits its body for a full block of channels, and for the last one if that is less."""
        for whole in k.branches(channels >= self.width) if self.rest else [True]:
            count = self.width if whole else self.rest
            yield [
                None if count - n >= self.lanes else count - n for n in range(0, count, self.lanes)
            ]
