"""Register tiles: the blocks of sums that a kernel keeps in vector registers.

A register tile is some pixels (its rows) by some vectors of output channels. AVX2 has 16 registers
of 8 lanes, and for 16 channels the best register tile is 6 rows by 2 vectors:

    12 registers hold the sums of 6 pixels by 16 channels
     2 hold the 16 weights of one input channel
     1 holds one pixel's value of that input channel, in every lane

Each input channel then costs 2 + 6 loads for 12 multiply-adds.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from tilert.jit.dots import FMA, Dot
from tilert.jit.ir_builder import IrBuilder, Variable
from tilert.jit.isa import Isa
from tilert.jit.values import Mask, Number, Pointer
from tilert.region import round_up

MAX_ROWS = 8
"""The most pixels in a register tile. Each needs a pointer, and x86 has few registers for those."""
SUMS_IN_FLIGHT = 8
"""The independent sums that keep a core busy: two multiply-add units of four cycles each."""
ANY_REST = -1
"""The `rest` of a layer whose count of channels is a free size, which kernels read as they run."""

Starts: TypeAlias = Callable[[int], list[Number]]
"""Emits the first value of each vector in one row of a register tile."""


class PixelGroup(NamedTuple):
    """The pixels that one register tile computes: `size` of them, from number `first` on."""

    first: Number
    size: Number
    is_short: Number
    """Whether the group has fewer pixels than the register tile has rows."""


class RegisterTile(NamedTuple):
    """The shape of a register tile: `rows` pixels by `vectors` vectors of `lanes` channels."""

    rows: int
    vectors: int
    lanes: int
    rest: int = 0
    """The channels in the layer's last block if that is not full, and else 0."""

    @property
    def width(self) -> int:
        """The output channels in one register tile, which are called a block of channels."""
        return self.vectors * self.lanes

    @classmethod
    @lru_cache(maxsize=256)
    def best(cls, isa: Isa, channels: int) -> "RegisterTile":
        """The register tile that loses least time to padded channels, loads and idle units."""

        def cost(tile: RegisterTile) -> tuple[float, int, int]:
            sums, loads = tile.rows * tile.vectors, tile.rows + tile.vectors
            slowdown = max(sums, loads, SUMS_IN_FLIGHT) / sums
            return round_up(channels, tile.width) * slowdown, -sums, -tile.rows

        # Besides the sums, each vector of weights needs a register, and so does a pixel's value.
        widths = range(1, isa.max_vectors + 1)
        tiles = [cls(min(MAX_ROWS, (isa.registers - n - 1) // n), n, isa.lanes) for n in widths]
        best = min(tiles, key=cost)
        return best._replace(rest=channels % best.width)

    @contextmanager
    def groups(self, k: IrBuilder, count: Number) -> Iterator[PixelGroup]:
        """Emits a loop over `count` pixels, with one turn for each register tile.

        The last few groups are one row short, which wastes less than one group that is nearly
        empty. With 6 rows, 21 pixels go as 6 + 5 + 5 + 5, not as 6 + 6 + 6 + 3.
        """
        groups = k.ceil_div(count, self.rows)
        full = (count - groups * (self.rows - 1)).at_least(0)
        with k.loop(groups) as group:
            first, is_short = group * (self.rows - 1) + group.at_most(full), group >= full
            size = is_short.choose(k.lift(self.rows - 1), self.rows)
            yield PixelGroup(first, size.at_most(count - first), is_short)

    @contextmanager
    def sums(
        self, k: IrBuilder, target: Pointer, rows: int, start: float | Starts = 0
    ) -> Iterator[list[list[Variable[Number]]]]:
        """Gives its body the sums of `rows` pixels, and then stores them densely at `target`."""
        k.clobber_registers()
        if not callable(start):
            initial = [k.constant(start, target.dtype, self.lanes)] * self.vectors
        starts = (start(row) if callable(start) else initial for row in range(rows))
        sums = [list(map(k.variable, row)) for row in starts]
        yield sums
        for number, total in enumerate(total for row in sums for total in row):
            (target + number * self.lanes).store(total.value)

    def masks(self, k: IrBuilder, channels: Number) -> Iterator[list[Mask]]:
        """Emits its body for a full block of channels, and again for a last block that is not full.

        `channels` is the number still to do, and the body gets a mask for each vector. With 2
        vectors of 8 lanes and a `rest` of 12, it gets [None, None] and then [None, 4].
        """
        for whole in k.branches(channels >= self.width) if self.rest else [True]:
            if not whole and self.rest == ANY_REST:
                yield [k.mask(channels - n, self.lanes) for n in range(0, self.width, self.lanes)]
                continue
            count = self.width if whole else self.rest
            yield [
                None if count - n >= self.lanes else count - n for n in range(0, count, self.lanes)
            ]


def add_products(
    totals: Sequence[Variable[Number]], cell: Number, factors: Sequence[Number], dot: Dot = FMA
) -> None:
    """Emits one term for one row of a register tile: adds `cell` times a factor to each total."""
    for total, factor in zip(totals, factors, strict=True):
        total.value = dot.apply(total.value, cell, factor)
