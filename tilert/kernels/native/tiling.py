"""The block of results that a kernel holds in registers."""

from typing import NamedTuple

from tilert.kernels.native.isa import Isa
from tilert.region import round_up

MAX_ROWS = 8
"""Each row needs a pointer, and x86 has few registers for those."""
CHAINS_IN_FLIGHT = 8
"""Two multiply-add units, four cycles each: with fewer independent sums they stand idle."""


class RegisterTile(NamedTuple):
    """`rows` pixels by `vectors` vectors of channels."""

    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @classmethod
    def best(cls, isa: Isa, channels: int) -> "RegisterTile":
        """The one that wastes the least on padded channels, on loads and on waiting."""

        def cost(tile: RegisterTile) -> tuple[float, int, int]:
            sums, loads = tile.rows * tile.vectors, tile.rows + tile.vectors
            slowdown = max(sums, loads, CHAINS_IN_FLIGHT) / sums
            return round_up(channels, tile.width) * slowdown, -sums, -tile.rows

        # Besides the sums: a register for each vector of weights, and one for a broadcast pixel.
        widths = range(1, isa.max_vectors + 1)
        tiles = [cls(min(MAX_ROWS, (isa.registers - n - 1) // n), n, isa.lanes) for n in widths]
        return min(tiles, key=cost)
