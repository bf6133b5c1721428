"""Convolution and pooling. ONNX is channels-first; a pass cancels the transposes added here."""

from collections.abc import Sequence

from tilert.formats.onnx.registry import Context, imports
from tilert.graph import compose
from tilert.graph.core import Value
from tilert.kernels.window import Slide, Window
from tilert.ops.base import require
from tilert.region import ceil_div


def channels_last(x: Value) -> Value:
    return compose.move_axis(x, 1, -1)


def channels_first(x: Value) -> Value:
    return compose.move_axis(x, -1, 1)


def read_window(
    x: Value,
    sizes: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
) -> Window:
    rank = x.rank - 2
    require(rank > 0, "its input needs a batch axis, a channel axis and a spatial one")
    strides, dilations, pads = (
        strides or [1] * rank,
        dilations or [1] * rank,
        pads or [0] * 2 * rank,
    )
    lengths = {len(sizes), len(strides), len(dilations), len(pads) / 2}
    require(lengths == {rank}, f"its window does not have {rank} axes")
    require(min(*sizes, *strides, *dilations) > 0, "sizes, strides and dilations must be positive")
    slides = tuple(map(Slide, sizes, strides, dilations))
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        axes = zip(slides, x.shape[2:], strict=True)
        return tuple(slide.same(n, odd_first=auto_pad == "SAME_LOWER") for slide, n in axes)
    require(auto_pad in ("NOTSET", "VALID", ""), f'auto_pad cannot be "{auto_pad}"')
    if auto_pad == "VALID":
        return slides
    return tuple(map(Slide, sizes, strides, dilations, pads[:rank], pads[rank:]))


def rounded_up(window: Window, x: Value) -> Window:
    """Padded for `ceil_mode`: a last, partial window counts if it starts before the input ends."""
    slides = []
    for slide, extent in zip(window, x.shape[2:], strict=True):
        last = ceil_div(extent + slide.before + slide.after - slide.span, slide.stride)
        if last * slide.stride >= extent + slide.before:
            last -= 1
        slides.append(slide._replace(after=max(0, slide.reach(last, last + 1)[1] - extent)))
    return tuple(slides)


@imports("Conv")
def conv(
    _: Context,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    window = read_window(x, kernel_shape or w.shape[2:], strides, dilations, pads, auto_pad)
    y = compose.conv(channels_last(x), channels_last(w), window, group)
    if bias is not None:
        require(bias.shape == y.shape[-1:], f"its bias must have shape {y.shape[-1:]}")
        y = y + bias
    return channels_first(y)


@imports("MaxPool")
def max_pool(
    context: Context,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    window = read_window(x, kernel_shape, strides, dilations, pads, auto_pad)
    window = rounded_up(window, x) if ceil_mode else window
    return channels_first(compose.pool(channels_last(x), "max", window))


@imports("AveragePool")
def average_pool(
    _: Context,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    window = read_window(x, kernel_shape, strides, dilations, pads, auto_pad)
    counted = tuple((slide.before, slide.after) for slide in window) if count_include_pad else ()
    window = rounded_up(window, x) if ceil_mode else window
    return channels_first(compose.pool(channels_last(x), "average", window, counted))


@imports("GlobalAveragePool")
def global_average_pool(_: Context, x: Value) -> Value:
    return compose.reduce(x, "mean", range(2, x.rank))


@imports("GlobalMaxPool")
def global_max_pool(_: Context, x: Value) -> Value:
    return compose.reduce(x, "max", range(2, x.rank))
