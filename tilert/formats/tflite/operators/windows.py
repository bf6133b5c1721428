"""Convolution and pooling. TFLite is channels-last, as the core operators are."""

import struct
from collections.abc import Callable, Sequence

from tilert.errors import ModelError
from tilert.formats.tflite.operators.elementwise import activate
from tilert.formats.tflite.registry import OpContext, Sees, imports
from tilert.graph.core import Value
from tilert.kernels.window import Slide, Window
from tilert.lowering import compose, upsampling
from tilert.model import any_size
from tilert.ops.base import require
from tilert.ops.windowed import PoolKind

POOLS: dict[str, PoolKind] = {
    "AVERAGE_POOL_2D": "average",
    "L2_POOL_2D": "l2",
    "MAX_POOL_2D": "max",
}


def read_window(
    shape: Sequence[int],
    sizes: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: str,
) -> Window:
    """The window that slides over a tensor of `shape`."""
    rank = len(strides) + 2
    require(len(shape) == len(sizes) + 2 == rank, f"its input and any filter need {rank} axes")
    require(min(*sizes, *strides, *dilations) > 0, "sizes, strides and dilations must be positive")
    slides = tuple(map(Slide, sizes, strides, dilations))
    return tuple(map(Slide.same, slides, shape[1:-1])) if padding == "same" else slides


def finish(y: Value, bias: Value | None, activation: str | None) -> Value:
    """Adds a bias for each channel, and applies a fused activation."""
    if bias is not None:
        require(bias.spec.size == y.shape[-1], f"its bias must have {y.shape[-1]} elements")
        y = y + compose.reshape(bias, y.shape[-1:])
    return activate(y, activation)


def groups_of(x: Value, depth: int) -> int:
    """From the input channels that a filter reads."""
    channels = x.shape[-1]
    require(depth and channels % depth == 0, f"its filter takes {depth} channels, not {channels}")
    return channels // depth


@imports("CONV_2D", "DEPTHWISE_CONV_2D")
def conv_2d(
    context: OpContext,
    x: Value,
    filters: Value,
    bias: Value | None = None,
    *,
    padding: str = "same",
    stride_h: int = 0,
    stride_w: int = 0,
    dilation_h: int = 1,
    dilation_w: int = 1,
    activation: str | None = None,
) -> Value:
    strides, dilations = (stride_h, stride_w), (dilation_h, dilation_w)
    window = read_window(x.shape, filters.shape[1:-1], strides, dilations, padding)
    if context.operator.kind == "CONV_2D":
        y = compose.conv(x, filters, window, groups_of(x, filters.shape[-1]))
    else:
        y = compose.depthwise(x, filters, window)
    return finish(y, bias, activation)


@imports("CONV_3D", "CONV_3D_TRANSPOSE")
def conv_3d(
    context: OpContext,
    first: Value,
    filters: Value,
    third: Value | None = None,
    fourth: Value | None = None,
    *,
    padding: str = "same",
    stride_d: int = 0,
    stride_h: int = 0,
    stride_w: int = 0,
    dilation_d: int = 1,
    dilation_h: int = 1,
    dilation_w: int = 1,
    activation: str | None = None,
) -> Value:
    """Its inputs are (x, filters, bias), or transposed (output shape, filters, x, bias)."""
    strides, dilations = (stride_d, stride_h, stride_w), (dilation_d, dilation_h, dilation_w)
    if context.operator.kind == "CONV_3D":
        require(fourth is None, "it has too many inputs")
        window = read_window(first.shape, filters.shape[:-2], strides, dilations, padding)
        y = compose.conv(first, compose.move_axis(filters, -1, 0), window)
        return finish(y, third, activation)
    if third is None:
        raise ModelError('it lacks its input "x"')

    def lower(shape: list[int]) -> Value:
        window = read_window(shape, filters.shape[:-2], strides, dilations, padding)
        return _transposed(third, compose.move_axis(filters, -2, 0), fourth, window, shape)

    return activate(_to_output_shape(context, first, third, lower), activation)


@imports("TRANSPOSE_CONV")
def transpose_conv(
    context: OpContext,
    output_shape: Value,
    filters: Value,
    x: Value,
    bias: Value | None = None,
    *,
    padding: str = "same",
    stride_h: int = 0,
    stride_w: int = 0,
    activation: str | None = None,
) -> Value:
    def lower(shape: list[int]) -> Value:
        window = read_window(shape, filters.shape[1:-1], (stride_h, stride_w), (1, 1), padding)
        return _transposed(x, filters, bias, window, shape)

    return activate(_to_output_shape(context, output_shape, x, lower), activation)


@imports("Convolution2DTransposeBias", custom=True)
def mediapipe_transpose_conv(
    _: OpContext, x: Value, filters: Value, bias: Value, *, custom_options: bytes
) -> Value:
    """Its options are a C structure of three integers, of which the padding counts from 1."""
    require(len(custom_options) >= 12, "its options are cut off")
    code, stride_w, stride_h = struct.unpack_from("<3i", custom_options)
    require(code in (1, 2), f"its padding cannot be {code}")
    slides = read_window(x.shape, filters.shape[1:-1], (stride_h, stride_w), (1, 1), "valid")
    sizes = [
        n * slide.stride if code == 1 else (n - 1) * slide.stride + slide.size
        for n, slide in zip(x.shape[1:-1], slides, strict=True)
    ]
    window = tuple(map(Slide.same, slides, sizes)) if code == 1 else slides
    return _transposed(x, filters, bias, window, [x.shape[0], *sizes, filters.shape[0]])


def _to_output_shape(
    context: OpContext, shape: Value, x: Value, lower: Callable[[list[int]], Value]
) -> Value:
    """Calls `lower` with the shape that a transposed convolution is to give."""
    (sizes,) = context.integers(shape)
    require(len(sizes) == x.rank > 0, f"its output shape must have {x.rank} sizes")
    lengths, is_stored = dict(enumerate(sizes[:-1])), any_size.stored(shape, x.rank)[:-1]
    return any_size.resize(x, lengths, is_stored, lambda new: lower([*new.values(), sizes[-1]]))


def _transposed(
    x: Value, filters: Value, bias: Value | None, window: Window, shape: Sequence[int]
) -> Value:
    """The transpose of the convolution that slides `window` over a tensor of `shape`."""
    axes = list(zip(window, x.shape[1:-1], shape[1:-1], strict=True))
    fits = all(slide.outputs(size) == n for slide, n, size in axes)
    fits &= (shape[0], shape[-1]) == (x.shape[0], filters.shape[0])
    require(fits, f"it cannot give an output of shape {tuple(shape)}")
    cropped = (
        s._replace(after=(n - 1) * s.stride + s.span - s.before - size) for s, n, size in axes
    )
    return upsampling.conv_transpose(x, filters, tuple(cropped), bias=bias)


@imports(*POOLS, sees=Sees.OUTPUT_SCALE)
def pool_2d(
    context: OpContext,
    x: Value,
    *,
    padding: str = "same",
    stride_h: int = 0,
    stride_w: int = 0,
    filter_h: int = 0,
    filter_w: int = 0,
    activation: str | None = None,
) -> Value:
    sizes = [filter_h, filter_w]
    if padding == "same":  # a window of twice the image covers all of it, wherever it stands
        sizes = [min(size, 2 * n + 1) for size, n in zip(sizes, x.shape[1:], strict=False)]
    window = read_window(x.shape, sizes, (stride_h, stride_w), (1, 1), padding)
    return activate(compose.pool(x, POOLS[context.operator.kind], window), activation)
