"""Depth-to-space, its inverse, and transposed convolution. Tensors are channels-last."""

from collections.abc import Sequence
from math import prod

from tilert.graph.core import Value
from tilert.kernels.window import Slide, Window
from tilert.lowering import compose
from tilert.lowering.padding import pad, pad_axis
from tilert.ops.base import require
from tilert.ops.resampling import ChannelOrder, DepthToSpace, SpaceToDepth
from tilert.region import ceil_div


def depth_to_space(x: Value, block: Sequence[int], order: ChannelOrder = "DCR") -> Value:
    """Spreads channels over blocks of pixels. `block` has a size for each spatial axis."""
    y = x.graph.add(DepthToSpace(tuple(map(int, block)), order), x)
    return x if prod(block) == 1 else y


def space_to_depth(x: Value, block: Sequence[int], order: ChannelOrder = "DCR") -> Value:
    y = x.graph.add(SpaceToDepth(tuple(map(int, block)), order), x)
    return x if prod(block) == 1 else y


def conv_transpose(
    x: Value, filters: Value, window: Window, groups: int = 1, bias: Value | None = None
) -> Value:
    """Computes the transpose of the convolution with `window`.

    `filters` is (output channels, *taps, input channels of a group). An axis of n cells becomes
    (n - 1) * stride + span, less the window's `before` and `after`, which may be negative.

    Outputs that lie a stride apart meet the same taps. So each of these phases is a plain
    convolution; one Conv computes them all as channels, which are then spread out in space.
    With stride 2 and taps (a, b, c, d), output 2i is a x[i] + c x[i - 1], and output 2i + 1 is
    b x[i] + d x[i - 1]: two phases, with the filters (c, a) and (d, b).
    """
    require(x.rank == len(window) + 2, f"its input must have {len(window) + 2} axes, not {x.rank}")
    taps = tuple(slide.size for slide in window)
    require(filters.shape[1:-1] == taps, f"its filter does not match a window of {taps}")
    positive = all(min(slide.size, slide.stride, slide.dilation) > 0 for slide in window)
    require(positive, "window sizes, strides and dilations must be at least 1")
    channels, strides = filters.shape[0], [slide.stride for slide in window]
    require(groups > 0 and channels % groups == 0, f"it cannot have {groups} groups")
    # With groups, the phases of a channel lie side by side, so that each group stays together.
    order: ChannelOrder = "DCR" if groups == 1 else "CRD"

    slides, cuts = [], {}
    for axis, slide in enumerate(window, 1):
        plain, cuts[axis] = _phase_slide(slide, x.shape[axis])
        slides.append(plain)
    y = compose.conv(x, _phase_filters(filters, window, order), tuple(slides), groups)
    if bias is not None:
        require(bias.shape == (channels,), f"its bias must have shape {(channels,)}")
        by_phase = compose.expand(bias, (prod(strides), channels))
        y = y + compose.reshape(by_phase if order == "DCR" else compose.transpose(by_phase), [-1])
    return compose.sliced(depth_to_space(y, strides, order), cuts)


def _phase_slide(slide: Slide, extent: int) -> tuple[Slide, slice]:
    """Returns one axis of the window that computes all phases, and the crop of its result."""
    stride = slide.stride
    start, stop = slide.before, (extent - 1) * stride + slide.span - slide.after
    require(start <= stop, f"its padding leaves {stop - start} cells")
    plain = (
        Slide(slide.size, 1, slide.dilation) if stride == 1 else Slide(ceil_div(slide.span, stride))
    )
    overlap = plain.span - 1
    before = max(0, overlap - start // stride)
    after = max(0, ceil_div(stop, stride) - extent, plain.span - before - extent)
    skipped = (overlap - before) * stride
    return plain._replace(before=before, after=after), slice(start - skipped, stop - skipped)


def _phase_filters(filters: Value, window: Window, order: ChannelOrder) -> Value:
    """Arranges filters as (phases and output channels, *reversed taps of a phase, inputs)."""
    channels, depth, rank = filters.shape[0], filters.shape[-1], len(window)
    for axis, slide in enumerate(window, 1):
        if slide.stride > 1 and slide.dilation > 1:
            filters = _dilated(filters, axis, slide)
    axes = list(zip(filters.shape[1:], (slide.stride for slide in window), strict=False))
    filters = pad(filters, [(0, 0), *((0, -size % stride) for size, stride in axes), (0, 0)])
    pairs = [(ceil_div(size, stride), stride) for size, stride in axes]
    filters = compose.reshape(filters, (channels, *(n for pair in pairs for n in pair), depth))
    taps, phases = range(1, 2 * rank, 2), range(2, 2 * rank + 1, 2)
    filters = compose.sliced(filters, dict.fromkeys(taps, slice(None, None, -1)))
    outputs = (*phases, 0) if order == "DCR" else (0, *phases)
    filters = compose.transpose(filters, (*outputs, *taps, -1))
    return compose.reshape(filters, (prod(filters.shape[: rank + 1]), *filters.shape[rank + 1 :]))


def _dilated(filters: Value, axis: int, slide: Slide) -> Value:
    """Puts the zeros that a dilation stands for between the taps of `axis`."""
    before, after = filters.shape[:axis], filters.shape[axis + 1 :]
    spaced = pad_axis(compose.unsqueeze(filters, [axis + 1]), axis + 1, 0, slide.dilation - 1)
    spaced = compose.reshape(spaced, (*before, slide.size * slide.dilation, *after))
    return compose.sliced(spaced, {axis: slice(slide.span)})
