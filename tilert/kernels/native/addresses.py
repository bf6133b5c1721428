"""Tables of addresses, which take strides, dilation and padding out of a kernel's inner loops.

This is also known as an indirection buffer. A table serves a chunk of output pixels, and has a
column for each. It has a row for the output, for each operand of the epilogue that varies by pixel,
and for each tap of the window. A tap that falls in the padding points at the filler: one pixel that
holds the padding's value in every channel.

For input pixels a b c d, a window of 3 and one cell of padding on each side, the table holds the
addresses of:

    output    y0      y1  y2  y3
    tap 0     filler  a   b   c
    tap 1     a       b   c   d
    tap 2     b       c   d   filler

So every pixel is computed by the same instructions, wherever the edges of the image or of the tile
fall.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tilert.dtypes import INT64
from tilert.jit.ir_builder import IrBuilder, TensorArgument
from tilert.jit.values import Number, Operand, Pointer
from tilert.kernels.native.epilogue import StreamedInput
from tilert.kernels.native.register_tiles import MAX_ROWS
from tilert.kernels.window import Window
from tilert.region import round_up

SPARE_ENTRIES = 2 * MAX_ROWS
"""The entries after each row of the table, for stores and register tiles that overshoot it."""
FILLER_UNIT = 64
"""The filler's channels are rounded up to this many, the width of the widest register tile."""


class AxisArguments(NamedTuple):
    """The first four fields of a Slide, as values that a kernel reads at run time."""

    size: Number
    stride: Number
    dilation: Number
    before: Number


def window_parameters(window: Window) -> tuple[int, ...]:
    """The parameters that a kernel reads back as one AxisArguments for each axis."""
    return tuple(number for slide in window for number in slide[: len(AxisArguments._fields)])


def workspace_bytes(channels: int, chunk: int, rows: int) -> int:
    """The most bytes of a filler and of a table with `rows` rows for `chunk` pixels."""
    return 4 * round_up(channels, FILLER_UNIT) + 8 * rows * (chunk + SPARE_ENTRIES)


class AddressTable:
    """Emits the code that fills a table of addresses in the workspace, and that reads it."""

    def __init__(
        self,
        k: IrBuilder,
        chunk: Number,
        window: Sequence[AxisArguments],
        x: TensorArgument,
        targets: Sequence[tuple[StreamedInput, TensorArgument]],
        fill: Operand,
    ) -> None:
        """`targets` are the tensors with a row of their own, of which the output is the first."""
        self._k, self._window, self._x, self._targets = k, window, x, targets
        self._out = targets[0][1]
        self._lanes = max(k.lanes // 2, 2)
        self.pitch = chunk + SPARE_ENTRIES
        """The distance between two rows of the table, in entries."""
        self.taps = k.lift(1)
        for axis in window:
            self.taps *= axis.size

        self.cell_type = x.data.dtype
        self._filler = k.workspace.of(self.cell_type)
        filling = fill if isinstance(fill, Number) else k.constant(fill, self.cell_type)
        cells = (x.sizes[-1] + (FILLER_UNIT - 1)) // FILLER_UNIT * FILLER_UNIT
        with k.loop(cells, step=k.lanes) as cell:
            (self._filler + cell).store(filling.splat(k.lanes))
        self._table = (self._filler + cells).of(INT64)
        self.end = self._table + self.pitch * (self.taps + len(targets))
        """The first address after the table, from which the kernel may use the workspace."""

    def tap_row(self, pixel: Number) -> Pointer:
        """The first tap's entry for `pixel`. Each further tap's entry is `pitch` further on."""
        return self._table + (self.pitch * len(self._targets) + pixel)

    def target(self, number: int, pixel: Number) -> Pointer:
        """The address of `pixel` in the tensor `targets[number]`."""
        return self._table.follow(self.pitch * number + pixel, self._targets[number][0].dtype)

    def build(self, batch: Sequence[Number], first: Number, count: Number) -> None:
        """Fills the table for `count` pixels from `first` on, one row of the image at a time.

        `batch` fixes the leading axes, and pixels are numbered through the others. The taps of the
        pixels after the last point at the filler, since a register tile may read them.
        """
        k, (*outer, width) = self._k, self._out.sizes[len(batch) : -1]
        done = k.variable(k.lift(0))
        with k.repeat() as again:
            pixel = done.value
            row, column = (first + pixel) // width, (first + pixel) % width
            index = [*batch, *k.unravel(row, outer), column]
            length = (width - column).at_most(count - pixel)
            for number, (stream, tensor) in enumerate(self._targets):
                entries = self._table + (self.pitch * number + pixel)
                step = tensor.strides[-2] * stream.dtype.itemsize
                self._write(entries, length, stream.row(tensor, index).address(), step)
            self._write_taps(self.tap_row(pixel), index, length)
            done.value = pixel + length
            again.append(done.value < count)
        with k.loop(self.taps) as tap:
            (self.tap_row(count) + tap * self.pitch).store(self._filler.address().splat(MAX_ROWS))

    def build_cells(self, index: list[Number], count: Number) -> None:
        """Fills only the taps' rows, with `count` consecutive input pixels in each.

        They start under the output pixel at `index`. The sliding kernel applies the stride itself.
        """
        self._write_taps(self.tap_row(self._k.lift(0)), index, count, self._k.lift(1))

    def _write_taps(
        self,
        entries: Pointer,
        index: list[Number],
        length: Number,
        stride: Number | None = None,
    ) -> None:
        """Writes `length` entries for every tap, starting with the output pixel at `index`."""
        k, x, window = self._k, self._x, self._window
        pixel_bytes = x.strides[-2] * self.cell_type.itemsize
        if not window:
            self._write(entries, length, x.at(index).address(), pixel_bytes)
            return
        row, plain = k.variable(entries), len(index) - len(window)
        with k.loops([axis.size for axis in window]) as taps:
            cells = [
                (self._out.origin[n] + index[n]) * axis.stride
                + tap * axis.dilation
                - axis.before
                - x.origin[n]
                for n, (axis, tap) in enumerate(zip(window, taps, strict=True), plain)
            ]
            extent = x.sizes[-2]
            for cell, size in zip(cells[:-1], x.sizes[plain:], strict=False):
                extent = cell.within(size).choose(extent, 0)
            stride, start = stride or window[-1].stride, x.at([*index[:plain], *cells]).address()
            self._write(row.value, length, start, pixel_bytes * stride, (cells[-1], stride, extent))
            row.value += self.pitch

    def _write(
        self,
        entries: Pointer,
        length: Number,
        start: Number,
        step: Number,
        bounds: tuple[Number, Number, Number] | None = None,
    ) -> None:
        """Writes `length` addresses from `start` on, `step` bytes apart.

        `bounds` gives the first entry's column in the input, the columns between entries, and the
        input's width. An entry whose column lies outside the input points at the filler.
        """
        k, lanes = self._k, self._lanes
        addresses = k.variable(k.iota(lanes) * step + start)
        cells = k.variable(k.iota(lanes) * bounds[1] + bounds[0]) if bounds else None
        with k.loop(length, step=lanes) as entry:
            chosen = addresses.value
            if bounds and cells:
                chosen = cells.value.within(bounds[2]).choose(chosen, self._filler.address())
                cells.value += bounds[1] * lanes
            (entries + entry).store(chosen)
            addresses.value += step * lanes
