"""Operators for convolution and pooling, on tensors of shape (batch, *spatial, channels)."""

from dataclasses import dataclass
from math import prod
from typing import ClassVar, Literal

import numpy as np

from tilert.dtypes import extremes
from tilert.errors import UnsupportedError
from tilert.kernels.numpy import portable, windows
from tilert.kernels.window import Window
from tilert.ops.base import Op, TensorSpec, common_type, require
from tilert.ops.footprint import Follow, Footprint, Reach, blocks
from tilert.ops.matmul import summed_by_blas
from tilert.region import Array, Shape, Tile
from tilert.sizes import as_size, maximum

PoolKind = Literal["max", "sum", "average", "l2"]

MAX_OVERHANG = 1 << 20
"""The cells by which a window, a stride or padding may exceed the size of its axis.

The bound keeps the offsets that kernels compute well within int64.
"""


def window_outputs(window: Window, x: TensorSpec) -> Shape:
    """Checks `window` against `x`, and returns the output's shape without its channels."""
    require(x.rank == len(window) + 2, f"its input must have {len(window) + 2} axes, not {x.rank}")
    for slide, extent in zip(window, x.shape[1:], strict=False):
        positive = min(slide.size, slide.stride, slide.dilation) > 0
        require(positive, "window sizes, strides and dilations must be at least 1")
        require(min(slide.before, slide.after) >= 0, "padding may not be negative")
        if max(slide.span, *slide) > extent + MAX_OVERHANG:
            raise UnsupportedError(
                f"tilert takes windows, steps and padding of at most {MAX_OVERHANG:,} cells more "
                f"than their axis, not {describe_window(window)}"
            )
        fits = extent == 0 or slide.outputs(extent) > 0
        require(fits, f"a window of {slide.span} cells does not fit in {extent} and the padding")
    sizes = (max(0, slide.outputs(n)) for slide, n in zip(window, x.shape[1:], strict=False))
    return (x.shape[0], *sizes)


def window_reaches(window: Window) -> dict[int, Reach | None]:
    """The reach of each spatial axis, in the form that `Footprint.aligned` takes."""
    return {axis: slide.reach for axis, slide in enumerate(window, 1)}


def padded_size(window: Window, out: TensorSpec, x: TensorSpec) -> int:
    """The elements of the input under the windows of the tile `out`, padding included."""
    reaches = (slide.reach(0, size) for slide, size in zip(window, out.shape[1:], strict=False))
    return as_size(x.shape[0] * prod(high - low for low, high in reaches) * x.shape[-1])


def padding_bytes(window: Window, out: TensorSpec, x: TensorSpec) -> int:
    """The bytes that a NumPy kernel's padded copy of the tile `x` holds besides `x`."""
    return maximum(padded_size(window, out, x) - x.size, 0) * x.dtype.itemsize


def describe_window(window: Window) -> str:
    """A text like "3x3 stride 2x2 pads 0,1,0,1", with the pads before and after each axis."""
    text = "x".join(str(slide.size) for slide in window)
    text += " stride " + "x".join(str(slide.stride) for slide in window)
    if any(slide.dilation > 1 for slide in window):
        text += " dilation " + "x".join(str(slide.dilation) for slide in window)
    return text + " pads " + ",".join(f"{slide.before},{slide.after}" for slide in window)


@dataclass(frozen=True)
class Conv(Op):
    """Convolves with filters of shape (output channels, *taps, input channels of a group)."""

    takes_epilogue: ClassVar[bool] = True

    window: Window
    groups: int = 1
    tuned_for: Shape | None = None
    """If the output has free sizes, the shape for which the algorithm is chosen."""

    def infer(self, x: TensorSpec, filters: TensorSpec) -> TensorSpec:
        pixels = window_outputs(self.window, x)
        taps = tuple(slide.size for slide in self.window)
        fits = filters.rank == x.rank and filters.shape[1:-1] == taps
        require(fits, f"its filter does not match a window of {taps}")
        channels, depth = filters.shape[0], filters.shape[-1]
        require(
            self.groups > 0 and channels % self.groups == 0,
            f"{channels} output channels do not divide into {self.groups} groups",
        )
        require(
            depth * self.groups == x.shape[-1],
            f"its input has {x.shape[-1]} channels, but its filter takes {depth * self.groups}",
        )
        return TensorSpec((*pixels, channels), common_type("fi", x, filters))

    def footprint(self, out: TensorSpec, x: TensorSpec, w: TensorSpec) -> tuple[Footprint, ...]:
        last = out.rank - 1
        group = blocks(out.shape[-1] // self.groups, w.shape[-1]) if self.groups > 1 else None
        return (
            Footprint.aligned(x.rank, window_reaches(self.window) | {last: group}),
            Footprint([Follow(last), *[None] * last]),
        )

    def grain(self, out: TensorSpec, x: TensorSpec, filters: TensorSpec) -> Shape:
        channels = out.shape[-1] // self.groups if self.groups > 1 else 1
        return (*[1] * (out.rank - 1), channels)

    def flops(self, out: TensorSpec, x: TensorSpec, filters: TensorSpec) -> float:
        return 2 * prod(filters.shape[1:])

    def temporaries(self, out: TensorSpec, x: TensorSpec, filters: TensorSpec) -> int:
        pixels, taps = prod(out.shape[:-1]), prod(filters.shape[1:-1])
        depthwise = filters.shape[-1] == 1 and x.shape[-1] == out.shape[-1]
        patches = 0 if depthwise else pixels * taps * x.shape[-1]
        copies = 2 * (x.nbytes + out.nbytes) + padding_bytes(self.window, out, x)
        # NumPy copies a strided operand through a buffer of this many elements.
        buffers = min(out.size, np.getbufsize())
        return copies + (patches + buffers) * x.dtype.itemsize

    def compute(self, out: Tile, x: Tile, filters: Tile) -> None:
        windows.convolve(out, x, filters.data, self.window)

    def fold(self, out: Tile, x: Tile, filters: Tile) -> None:
        windows.convolve(out, x, filters.data, self.window, portable.matmul)

    def machine_dependence(self, out: TensorSpec, *_: TensorSpec) -> str | None:
        return summed_by_blas(out)

    def describe(self, x: TensorSpec, filters: TensorSpec) -> str:
        grouping = " depthwise" if filters.shape[-1] == 1 else f" groups {self.groups}"
        return describe_window(self.window) + (grouping if self.groups > 1 else "")


@dataclass(frozen=True)
class Pool(Op):
    """Reduces each window to one value, ignoring padded cells. "l2" is the root mean square."""

    takes_epilogue: ClassVar[bool] = True

    kind: PoolKind
    window: Window
    counted: tuple[tuple[int, int], ...] = ()
    """For each spatial axis, the padded cells before and after it that a mean counts as zeros."""

    def infer(self, x: TensorSpec) -> TensorSpec:
        dtype = common_type("fiu" if self.kind in ("max", "sum") else "f", x)
        return TensorSpec((*window_outputs(self.window, x), x.shape[-1]), dtype)

    def footprint(self, out: TensorSpec, x: TensorSpec) -> tuple[Footprint]:
        return (Footprint.aligned(x.rank, window_reaches(self.window)),)

    def flops(self, out: TensorSpec, x: TensorSpec) -> float:
        return prod(slide.size for slide in self.window)

    def temporaries(self, out: TensorSpec, x: TensorSpec) -> int:
        return super().temporaries(out, x) + padding_bytes(self.window, out, x)

    def compute(self, out: Tile, x: Tile) -> None:
        if self.kind == "max":
            windows.pool(out, x, self.window, np.maximum, extremes(x.data.dtype)[0])
            return
        cells = x._replace(data=np.square(x.data)) if self.kind == "l2" else x
        windows.pool(out, cells, self.window, np.add, 0)
        if self.kind != "sum":
            axes = range(1, len(self.window) + 1)
            counts = prod(self.counts(axis, x.whole[axis], *out.bounds(axis)) for axis in axes)
            np.divide(out.data, np.asarray(counts, out.data.dtype), out=out.data)
        if self.kind == "l2":
            np.sqrt(out.data, out=out.data)

    def counts(self, axis: int, extent: int, start: int, stop: int) -> Array:
        """One axis's factor of a mean's divisor, shaped to broadcast against the output."""
        before, after = self.counted[axis - 1] if self.counted else (0, 0)
        taps = self.window[axis - 1].taps_within(-before, extent + after, start, stop)
        return taps.reshape(-1, *[1] * (len(self.window) + 1 - axis))

    def describe(self, x: TensorSpec) -> str:
        return f"{self.kind} {describe_window(self.window)}"
