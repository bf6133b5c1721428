"""Convolution and pooling. ONNX is channels-first; a pass cancels the transposes added here."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from tilert.dtypes import INT64
from tilert.formats.importer import forwards
from tilert.formats.onnx.registry import Context, imports
from tilert.graph.core import Value, ancestors, elementwise
from tilert.kernels.window import Slide, Window
from tilert.lowering import compose, indexing, upsampling
from tilert.lowering.functions import power, widened
from tilert.lowering.padding import pad
from tilert.model import any_size
from tilert.ops.base import common_type, require
from tilert.ops.movers import Slice
from tilert.ops.selection import MaxPoolIndices
from tilert.region import ceil_div, dense_strides
from tilert.sizes import maximum


def channels_last(x: Value) -> Value:
    return compose.move_axis(x, 1, -1)


def channels_first(x: Value) -> Value:
    return compose.move_axis(x, -1, 1)


def add_bias(y: Value, bias: Value | None) -> Value:
    """`y` is channels-last."""
    if bias is None:
        return y
    require(bias.shape == y.shape[-1:], f"its bias must have shape {y.shape[-1:]}")
    return y + bias


def read_window(
    x: Value,
    sizes: Sequence[int] = (),
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Window:
    """The window that slides over `x`. `sizes`, a filter's, stand in for `kernel_shape`."""
    rank, sizes = x.rank - 2, kernel_shape or sizes
    require(rank > 0, "its input needs a batch axis, a channel axis and a spatial one")
    _refuse_emptied(x)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads or [0] * 2 * rank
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


@forwards(read_window)
def pool_window(
    x: Value, *, ceil_mode: int = 0, **attributes: Any
) -> tuple[Window, dict[int, slice]]:
    """The window of a pool, and the cuts to make in its result.

    With `ceil_mode`, a last, partial window counts if it starts before the input ends.

    ONNX Runtime rounds the number of strides toward zero. So a window that exceeds the padded input
    by less than one stride gives one partial result, and by less than two strides gives none. Then
    one is computed all the same, and cut off.
    """
    slides, cuts = [], dict[int, slice]()
    for axis, slide in enumerate(read_window(x, **attributes), 2):
        extent = x.shape[axis]
        excess = slide.span - (slide.before + extent + slide.after)
        if 0 < excess < 2 * slide.stride and extent > 0 and not x.graph.windows_must_fit:
            cuts |= {axis: slice(0)} if excess >= slide.stride else {}
            slide = slide._replace(after=slide.after + excess)
        elif ceil_mode:
            last = ceil_div(-excess, slide.stride)
            if last * slide.stride >= extent + slide.before:
                last -= 1
            slide = slide._replace(after=maximum(0, slide.reach(last, last + 1)[1] - extent))
        slides.append(slide)
    return tuple(slides), cuts


def _refuse_emptied(x: Value) -> None:
    """ONNX Runtime slides no window over the nothing that an earlier pool has left.

    A classifier would go on, and answer without having seen its input.
    """
    for y in ancestors([x]) if 0 in x.shape[2:] else ():
        for node in y.nodes if isinstance(y.op, Slice) and not y.spec.size else ():
            fault = f'the window of node "{node.name}" does not fit, and has left it no cells'
            require(not node.op.endswith("Pool"), fault)


@imports("Conv")
@forwards(read_window)
def conv(
    _: Context, x: Value, w: Value, bias: Value | None = None, *, group: int = 1, **attributes: Any
) -> Value:
    window = read_window(x, w.shape[2:], **attributes)
    y = compose.conv(channels_last(x), channels_last(w), window, group)
    return channels_first(add_bias(y, bias))


@imports("ConvTranspose")
@forwards(read_window)
def conv_transpose(
    _: Context,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **attributes: Any,
) -> Value:
    window = read_window(x, w.shape[2:], auto_pad=auto_pad, **attributes)
    extents, extras = x.shape[2:], output_padding or [0] * len(window)
    sizes = output_shape[2:] if len(output_shape) == x.rank else output_shape
    if not sizes and auto_pad.startswith("SAME"):
        sizes = [extent * slide.stride for extent, slide in zip(extents, window, strict=True)]
    fits = len(extras) == len(window) and len(sizes) in (0, len(window)) and w.rank == x.rank
    require(
        fits, f"its filter, output_padding and output_shape must have {len(window)} spatial axes"
    )

    channels, width, *taps = w.shape
    require(
        channels == x.shape[1],
        f"its input has {x.shape[1]} channels, but its filter takes {channels}",
    )
    require(group > 0 and channels % group == 0, f"it cannot have {group} groups")
    filters = channels_last(compose.reshape(w, (group, channels // group, width, *taps)))
    filters = compose.reshape(filters, (group * width, *taps, channels // group))

    def lower(lengths: dict[int, int]) -> Value:
        slides = []
        for axis, (slide, extra) in enumerate(zip(window, extras, strict=True), 2):
            before, after = slide.before, slide.after
            require(min(before, after, extra) >= 0, "padding may not be negative")
            if lengths:
                total = (x.shape[axis] - 1) * slide.stride + slide.span + extra - lengths[axis]
                before = max(0, total // 2 if auto_pad == "SAME_UPPER" else ceil_div(total, 2))
                after = total - before
            slides.append(slide._replace(before=before, after=after - extra))
        y = upsampling.conv_transpose(channels_last(x), filters, tuple(slides), group, bias)
        return channels_first(y)

    lengths = dict(enumerate(sizes, 2))
    return (
        any_size.resize(x, lengths, [True] * len(sizes), lower) if output_shape else lower(lengths)
    )


@imports("DepthToSpace")
def depth_to_space(_: Context, x: Value, *, blocksize: int, mode: Any = "DCR") -> Value:
    return channels_first(upsampling.depth_to_space(channels_last(x), [blocksize] * 2, mode))


@imports("SpaceToDepth")
def space_to_depth(_: Context, x: Value, *, blocksize: int, mode: Any = "DCR") -> Value:
    return channels_first(upsampling.space_to_depth(channels_last(x), [blocksize] * 2, mode))


@imports("Col2Im")
@forwards(read_window, without=("auto_pad", "kernel_shape"))
def col2im(
    context: Context, x: Value, image_shape: Value, block_shape: Value, **attributes: Any
) -> Value:
    extents, sizes = context.integers(image_shape), context.integers(block_shape)
    require(x.rank == 3 and min(sizes, default=0) > 0, "it takes columns of non-empty blocks")
    leading = (x.shape[0], x.shape[1] // prod(sizes))
    window = read_window(compose.zeros(x, (*leading, *extents)), sizes, **attributes)
    axes = list(zip(window, extents, strict=True))
    counts = [max(0, slide.outputs(extent)) for slide, extent in axes]
    expected = (x.shape[0], leading[1] * prod(sizes), prod(counts))
    require(x.shape == expected, f"its input must have shape {expected}")
    padded = tuple(slide.before + extent + slide.after for slide, extent in axes)
    cells = context.graph.constant(0, INT64)
    for axis, (slide, step) in enumerate(zip(window, dense_strides(padded), strict=True)):
        for which, distance in ((axis, slide.dilation), (axis + len(window), slide.stride)):
            cells += indexing.positions(context.graph, (*sizes, *counts), which) * (distance * step)
    columns = compose.reshape(x, (*leading, cells.spec.size))
    cells = compose.reshape(cells, (1, 1, cells.spec.size))
    image = indexing.put(compose.zeros(x, (*leading, prod(padded))), {2: cells}, columns, "add")
    crops = [(0, 0), (0, 0), *((-slide.before, -slide.after) for slide in window)]
    return pad(compose.reshape(image, (*leading, *padded)), crops)


@imports("MaxPool")
@forwards(pool_window)
def max_pool(
    context: Context, x: Value, *, storage_order: int = 0, **attributes: Any
) -> list[Value]:
    window, cuts = pool_window(x, **attributes)
    image, extents = channels_last(x), x.shape[2:]
    outputs = [compose.pool(image, "max", window)]
    if context.output_count > 1:
        steps = dense_strides(extents[::-1])[::-1] if storage_order else dense_strides(extents)
        batch, channel = (indexing.positions(context.graph, image.shape, a) for a in (0, -1))
        planes = (batch * x.shape[1] + channel) * prod(extents)
        outputs.append(context.graph.add(MaxPoolIndices(window, steps), widened(image)) + planes)
    return [compose.sliced(channels_first(y), cuts) for y in outputs]


@imports("MaxUnpool")
@forwards(read_window, without=("auto_pad", "dilations"))
def max_unpool(
    context: Context, x: Value, indices: Value, output_shape: Value | None = None, **attributes: Any
) -> Value:
    require(indices.shape == x.shape, "its indices and values must have one shape")
    axes = zip(read_window(x, **attributes), x.shape[2:], strict=True)
    shape = [*x.shape[:2], *(s.reach(0, extent)[1] - s.after for s, extent in axes)]
    shape = shape if output_shape is None else context.integers(output_shape)
    require(len(shape) == x.rank and min(shape) >= 0, f"its output cannot have shape {shape}")
    cells, values = (compose.reshape(given, [x.spec.size]) for given in (indices, x))
    return compose.reshape(indexing.put(compose.zeros(x, [prod(shape)]), {0: cells}, values), shape)


@imports("AveragePool")
@forwards(read_window)
def average_pool(
    context: Context, x: Value, *, ceil_mode: int = 0, count_include_pad: int = 0, **attributes: Any
) -> Value:
    """The padding that `ceil_mode` adds is never counted.

    Before opset 19, ONNX Runtime counts all of a window that exceeds the padded input.
    """
    window, cuts = pool_window(x, ceil_mode=ceil_mode, **attributes)
    declared = read_window(x, **attributes) if ceil_mode or context.opset >= 19 else window
    counted = tuple((slide.before, slide.after) for slide in declared) if count_include_pad else ()
    y = compose.pool(channels_last(x), "average", window, counted)
    return compose.sliced(channels_first(y), cuts)


@imports("LpPool")
@forwards(pool_window)
def lp_pool(_: Context, x: Value, *, p: float = 2, **attributes: Any) -> Value:
    window, cuts = pool_window(x, **attributes)
    y = _norm(channels_last(x), p, lambda y: compose.pool(y, "sum", window))
    return compose.sliced(channels_first(y), cuts)


@imports("GlobalLpPool")
def global_lp_pool(_: Context, x: Value, *, p: float = 2) -> Value:
    _refuse_emptied(x)
    return _norm(x, p, lambda y: compose.reduce(y, "sum", range(2, x.rank)))


def _norm(x: Value, p: float, total: Callable[[Value], Value]) -> Value:
    require(p > 0, "its p must be positive")
    common_type("f", x.spec)
    return compose.cast(power(total(power(elementwise("abs", widened(x)), p)), 1 / p), x.dtype)


@imports("GlobalAveragePool", "GlobalMaxPool")
def global_pool(context: Context, x: Value) -> Value:
    _refuse_emptied(x)
    is_max = context.op_type == "GlobalMaxPool"
    return compose.reduce(x, "max" if is_max else "mean", range(2, x.rank))
