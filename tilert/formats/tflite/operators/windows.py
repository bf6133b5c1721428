"""Convolution and pooling. TFLite is channels-last, as the core operators are."""

from collections.abc import Sequence

from tilert.formats.tflite.operators.elementwise import activate
from tilert.formats.tflite.registry import Context, imports
from tilert.graph import compose
from tilert.graph.core import Value
from tilert.kernels.window import Slide, Window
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
    context: Context,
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


@imports(*POOLS)
def pool_2d(
    context: Context,
    x: Value,
    *,
    padding: str = "same",
    stride_h: int = 0,
    stride_w: int = 0,
    filter_h: int = 0,
    filter_w: int = 0,
    activation: str | None = None,
) -> Value:
    window = read_window(x.shape, (filter_h, filter_w), (stride_h, stride_w), (1, 1), padding)
    return activate(compose.pool(x, POOLS[context.operator.kind], window), activation)
