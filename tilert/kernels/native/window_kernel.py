"""The loops that the kernels for convolution, matrix products and pooling share.

The output tile is walked a chunk of pixels at a time, and each chunk a register tile at a time. A
kernel computes the sums of one register tile. `PixelWalk` finds the inputs for it, runs the
epilogue and stores the results.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tilert.dtypes import FLOAT32, DType
from tilert.jit.ir_builder import IrBuilder, TensorArgument
from tilert.jit.isa import LINE_BYTES
from tilert.jit.values import Mask, Number, Operand, Pointer
from tilert.kernels.native.addresses import AddressTable, AxisArguments
from tilert.kernels.native.epilogue import EpilogueWriter, WithEpilogue
from tilert.kernels.native.register_tiles import PixelGroup, RegisterTile


@dataclass(frozen=True)
class WindowKernel(WithEpilogue):
    """A kernel that reads a window of input pixels for each output pixel.

    Its parameters start with the number of pixels in a chunk, and the window.
    """

    rank: int
    spatial: int
    """How many of the axes before the channels have a window."""
    tile: RegisterTile

    def read_window(self, k: IrBuilder) -> tuple[Number, list[AxisArguments]]:
        """Reads the first parameters: the pixels in a chunk, and the window's axes."""
        return k.parameters(1)[0], [AxisArguments(*k.parameters(4)) for _ in range(self.spatial)]


class PixelWalk:
    """Emits one WindowKernel's loops over chunks and taps, and its stores."""

    def __init__(
        self,
        k: IrBuilder,
        kernel: WindowKernel,
        window: tuple[Number, list[AxisArguments]],
        out: TensorArgument,
        x: TensorArgument,
        fill: Operand = 0,
        sum_type: DType = FLOAT32,
    ) -> None:
        self._k, self._tile, self._out, self._chunk = k, kernel.tile, out, window[0]
        self._writer = EpilogueWriter(k, kernel.epilogue, out)
        self.addresses = AddressTable(k, *window, x, self._writer.row_tensors, fill)
        self.results = k.buffer(sum_type, kernel.tile.rows * kernel.tile.width)
        """The buffer in which `store` expects a register tile's sums."""

    @contextmanager
    def chunks(self, batch: Sequence[Number] = ()) -> Iterator[Number]:
        """Emits a loop over chunks of about equal size, and gives its body the number of pixels.

        Each turn first fills the table of addresses for its chunk.
        """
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
    def taps(self, first: Number, count: int) -> Iterator[list[Pointer]]:
        """Emits a loop over the taps, and gives its body the input pixel of `count` outputs."""
        entries = self._k.variable(self.addresses.tap_row(first))
        with self._k.loop(self.addresses.taps):
            yield [entries.value.follow(row, self.addresses.cell_type) for row in range(count)]
            entries.value += self.addresses.pitch

    def prefetch(self, rows: PixelGroup, channel: Number) -> None:
        """Prefetches what `store` will write and read, so that it arrives during the sums.

        One block of channels takes a line or two from each pixel, a pattern that the CPU's own
        prefetchers do not follow.
        """
        for number, (stream, _) in enumerate(self._writer.row_tensors):
            lines = range(0, self._tile.width, LINE_BYTES // stream.dtype.itemsize)
            for row in range(0 if stream.uniform else self._tile.rows):
                pixel = self.addresses.target(number, rows.first + row)
                for line in lines:
                    (pixel + channel + line).prefetch()

    def store(self, rows: PixelGroup, channel: Number, masks: Sequence[Mask]) -> None:
        """Runs the epilogue on `results`, and stores them from `channel` on in each pixel."""
        write = self._writer.for_channels(channel, masks, self._tile.lanes)
        with self._k.loop(rows.size) as row:
            targets = range(len(self._writer.row_tensors))
            pointers = [self.addresses.target(number, rows.first + row) for number in targets]
            write(self.results + row * self._tile.width, pointers)
