"""The frame that convolution, matrix products and pooling share.

The output is walked a chunk of pixels at a time, and each chunk a register tile at a time. A
subclass computes one register tile; the frame finds its inputs, then runs the epilogue and stores.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from tilert.dtypes import FLOAT32
from tilert.kernels.native import functions
from tilert.kernels.native.addresses import Addresses, Axis
from tilert.kernels.native.epilogue import Stream, WithEpilogue
from tilert.kernels.native.tiling import RegisterTile

if TYPE_CHECKING:
    from tilert.kernels.native.builder import Builder, Tensor, Variable
    from tilert.kernels.native.values import Number, Pointer

MAX_OPERANDS = 100
"""More than the steps that fusion puts in an epilogue can read."""


class Rows(NamedTuple):
    """The pixels of a register tile."""

    first: "Number"
    size: "Number"
    is_short: "Number"
    """Whether `size` is below the tile's rows."""


@dataclass(frozen=True)
class Sweep(WithEpilogue):
    """Its parameters start with the chunk size and the window."""

    rank: int
    spatial: int
    """How many of the axes before the channels have a window."""
    tile: RegisterTile

    @abstractmethod
    def emit(self, k: "Builder") -> None: ...

    def read_window(self, k: "Builder") -> tuple["Number", list[Axis]]:
        return k.parameters(1)[0], [Axis(*k.parameters(4)) for _ in range(self.spatial)]


class Walk:
    """The loops and stores of one Sweep."""

    def __init__(
        self,
        k: "Builder",
        kernel: Sweep,
        window: tuple["Number", list[Axis]],
        out: "Tensor",
        x: "Tensor",
        fill: float = 0,
    ) -> None:
        """Reads the epilogue's operands, which are the last arguments."""
        self._k, self._tile, self._epilogue, self._out = k, kernel.tile, kernel.epilogue, out
        self._chunk = window[0]
        self._operands = list(
            zip(kernel.epilogue.operands, kernel.epilogue.tensors(k), strict=True)
        )
        moving = [operand for operand in self._operands if operand[0].moves]
        targets = [(Stream(kernel.epilogue.dtype, kernel.rank, True, False), out), *moving]
        self.addresses = Addresses(k, *window, x, targets, fill)
        self._sums = k.buffer(FLOAT32, kernel.tile.rows * kernel.tile.width)

    @contextmanager
    def chunks(self, batch: Sequence["Number"] = ()) -> Iterator["Number"]:
        """Builds the table for each chunk, and gives its number of pixels. All are about equal."""
        k, pixels = self._k, self._k.lift(1)
        for size in self._out.sizes[len(batch) : -1]:
            pixels *= size
        rows = self._tile.rows
        step = k.ceil_div(k.ceil_div(pixels, k.ceil_div(pixels, self._chunk)), rows) * rows
        with k.loop(pixels, step=step) as first:
            count = (pixels - first).at_most(step)
            self.addresses.build(batch, first, count)
            yield count

    @contextmanager
    def groups(self, count: "Number") -> Iterator[Rows]:
        """The last few are a row short, which wastes less than one that is nearly empty."""
        k, rows = self._k, self._tile.rows
        groups = k.ceil_div(count, rows)
        full = (count - groups * (rows - 1)).at_least(0)
        with k.loop(groups) as group:
            first, is_short = group * (rows - 1) + group.at_most(full), group >= full
            size = is_short.choose(k.lift(rows - 1), rows)
            yield Rows(first, size.at_most(count - first), is_short)

    @contextmanager
    def taps(self, rows: Rows, count: int) -> Iterator[list["Pointer"]]:
        """For each tap, where its channels begin for each of `count` pixels."""
        entries = self._k.variable(self.addresses.tap_row(rows.first))
        with self._k.loop(self.addresses.taps):
            yield [entries.value.follow(row, FLOAT32) for row in range(count)]
            entries.value += self.addresses.pitch

    @contextmanager
    def sums(self, rows: int, start: float = 0) -> Iterator[list[list["Variable[Number]"]]]:
        """Accumulators, which are left where `store` finds them."""
        k, tile = self._k, self._tile
        initial = k.constant(start, FLOAT32, tile.lanes)
        sums = [[k.variable(initial) for _ in range(tile.vectors)] for _ in range(rows)]
        yield sums
        for number, total in enumerate(total for row in sums for total in row):
            (self._sums + number * tile.lanes).store(total.value)

    def masks(self, channels: "Number") -> Iterator[list["Number | None"]]:
        """Emits its body for a full register tile, and for one of fewer `channels`."""
        k, tile = self._k, self._tile
        for whole in k.branches(channels >= tile.width):
            offsets = range(0, tile.width, tile.lanes)
            yield [None if whole else k.mask(channels - offset, tile.lanes) for offset in offsets]

    def store(self, rows: Rows, channel: "Number", masks: Sequence["Number | None"]) -> None:
        k, lanes = self._k, self._tile.lanes
        vectors = [(channel + number * lanes, mask) for number, mask in enumerate(masks)]
        fixed = [
            [] if stream.moves else [stream.load(x.data, at, lanes, mask) for at, mask in vectors]
            for stream, x in self._operands
        ]
        with k.loop(rows.size) as row:
            targets = (self.addresses.target(n, rows.first + row) for n in range(MAX_OPERANDS))
            out = next(targets)
            sources = [next(targets) if stream.moves else x.data for stream, x in self._operands]
            for number, (cell, mask) in enumerate(vectors):
                values = [(self._sums + (row * self._tile.width + number * lanes)).load(lanes)]
                for (stream, _), source, held in zip(self._operands, sources, fixed, strict=True):
                    values.append(held[number] if held else stream.load(source, cell, lanes, mask))
                (out + cell).store(functions.run(self._epilogue.program, values), mask)
