"""Tables of addresses, which take strides, dilation and padding out of the inner loops.

For a chunk of output pixels there is a row of addresses for each tap of the window, and one for
each tensor that has a row per pixel. A tap in the padding points at a row of filler. So every
pixel is computed by the same instructions, whether or not it lies at an edge or in a cut.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tilert.dtypes import FLOAT32, INT64
from tilert.jit.ir_builder import IrBuilder, TensorArgument
from tilert.jit.values import Number, Pointer
from tilert.kernels.native.epilogue import StreamedInput
from tilert.kernels.native.register_tiles import MAX_ROWS
from tilert.kernels.window import Window
from tilert.region import round_up

SPARE_ENTRIES = 2 * MAX_ROWS
"""Entries after each row of the table, for vector stores and register tiles that overshoot."""
FILLER_UNIT = 64
"""Cells. The filler row is a whole number of the widest register tile."""


class AxisArguments(NamedTuple):
    """A Slide, read at run time."""

    size: Number
    stride: Number
    dilation: Number
    before: Number


def window_parameters(window: Window) -> tuple[int, ...]:
    return tuple(number for slide in window for number in slide[: len(AxisArguments._fields)])


def workspace_bytes(channels: int, chunk: int, rows: int) -> int:
    """For a table with `rows` rows."""
    return 4 * round_up(channels, FILLER_UNIT) + 8 * rows * (chunk + SPARE_ENTRIES)


class AddressTable:
    def __init__(
        self,
        k: IrBuilder,
        chunk: Number,
        window: Sequence[AxisArguments],
        x: TensorArgument,
        targets: Sequence[tuple[StreamedInput, TensorArgument]],
        fill: float,
    ) -> None:
        """The first of `targets` is the output."""
        self._k, self._window, self._x, self._targets = k, window, x, targets
        self._out = targets[0][1]
        self._lanes = max(k.lanes // 2, 2)
        self.pitch = chunk + SPARE_ENTRIES
        self.taps = k.lift(1)
        for axis in window:
            self.taps *= axis.size

        self._filler = k.workspace.of(FLOAT32)
        cells = (x.sizes[-1] + (FILLER_UNIT - 1)) // FILLER_UNIT * FILLER_UNIT
        with k.loop(cells, step=k.lanes) as cell:
            (self._filler + cell).store(k.constant(fill, FLOAT32, k.lanes))
        self._table = (self._filler + cells).of(INT64)

    def tap_row(self, pixel: Number) -> Pointer:
        """The first tap's entries from `pixel` on. The next tap's are `pitch` further."""
        return self._table + (self.pitch * len(self._targets) + pixel)

    def target(self, number: int, pixel: Number) -> Pointer:
        return self._table.follow(self.pitch * number + pixel, self._targets[number][0].dtype)

    def build(self, batch: Sequence[Number], first: Number, count: Number) -> None:
        """For pixels `first` to `first + count` of the axes after `batch`, a run at a time."""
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
        """Only the taps' rows, for `count` input cells in a row from under the pixel at `index`."""
        self._write_taps(self.tap_row(self._k.lift(0)), index, count, self._k.lift(1))

    def _write_taps(
        self,
        entries: Pointer,
        index: list[Number],
        length: Number,
        stride: Number | None = None,
    ) -> None:
        k, x, window = self._k, self._x, self._window
        if not window:
            self._write(entries, length, x.at(index).address(), x.strides[-2] * 4)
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
            self._write(
                row.value, length, start, x.strides[-2] * stride * 4, (cells[-1], stride, extent)
            )
            row.value += self.pitch

    def _write(
        self,
        entries: Pointer,
        length: Number,
        start: Number,
        step: Number,
        bounds: tuple[Number, Number, Number] | None = None,
    ) -> None:
        """Evenly spaced addresses. `bounds` is the first cell, the stride and the extent."""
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
