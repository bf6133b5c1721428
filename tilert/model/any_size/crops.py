"""Stored numbers in a Slice or a Pad."""

from collections.abc import Sequence

from tilert.graph.core import Value, ancestors
from tilert.model.any_size.retrace import Retrace
from tilert.ops.matmul import MatMul
from tilert.ops.windowed import Conv

OPEN_END = 1 << 30
"""From here on, an end means "as far as it goes". Exporters write the largest integer."""
ROUND_SIZE = 8
"""A padded size that this divides may have been rounded up on purpose."""


def crop(trace: Retrace, x: Value, axis: int, cut: slice, is_stored: Sequence[bool]) -> slice:
    twin = trace.twin()
    was = twin.inputs[0].shape[axis] if twin else None
    start, stop = (
        n if kept else None for n, kept in zip((cut.start, cut.stop), is_stored, strict=True)
    )
    if was is None:
        for number in start, stop:
            if number and trace.is_stale(abs(number)) and trace.is_freed(x, axis):
                trace.refuse(f"its bound {number}")
        return cut
    if was == x.shape[axis] and not trace.is_freed(x, axis):
        return cut
    is_forward, is_even = (cut.step or 1) > 0, start == -(stop or 0)
    bounds = [cut.start, cut.stop]
    for side, (number, whole) in enumerate([(start, -was), (stop, was)]):
        if number is None or abs(number) >= OPEN_END:
            continue
        if is_forward and number == whole and (number != -1 or was > 1):
            bounds[side] = _uncut(trace, x, axis, was, number)
        elif abs(number) > was:  # a limit on the length, unless it is another tensor's size
            if trace.is_stale(abs(number)):
                trace.refuse(f"its bound {number}")
        elif not _is_border(number, was, is_even=is_even) or (is_forward and side and number > 1):
            trace.refuse(f"its bound {number} on an axis of {was}")
        elif abs(number) > 1:
            trace.note(f"its bound {number} on axis {axis} stays, as the width of a border")
    return slice(bounds[0], bounds[1], cut.step)


def check_pad(
    trace: Retrace, x: Value, widths: Sequence[Sequence[int]], stored_axes: Sequence[int]
) -> None:
    """Padding up to a multiple of 8, say, is right only while it still gives such a multiple."""
    if (twin := trace.twin()) is None:
        return
    for axis in stored_axes:
        (before, after), was, size = widths[axis], twin.inputs[0].shape[axis], x.shape[axis]
        if was == size:
            continue
        if min(before, after) < 0:
            cuts = (width for width in (before, after) if width < 0)
            is_right = all(_is_border(width, was, is_even=before == after) for width in cuts)
        elif any(map(any, widths)):
            period = _power_of_two_in(was + before + after)
            may_round_up = before < after and period >= max(before + after + 1, ROUND_SIZE)
            is_right = not may_round_up or (size - was) % period == 0
        else:
            is_right = not axis or size % _idle_period(trace, twin.inputs[0], axis) == 0
        if not is_right:
            trace.refuse(f"its padding of {before} and {after} on an axis of {was}")


def _idle_period(trace: Retrace, x_was: Value, axis: int) -> int:
    """The multiple that a Pad of nothing rounds up to: the stride of the network after it.

    Without a stride, it may be any power of two that divided the declared size. But only an input
    is padded like that. Elsewhere, and before a pool, such a Pad is just a layer's border of 0.
    """
    declared = trace.declared
    is_input = not any(isinstance(x.op, Conv | MatMul) for x in ancestors([x_was]))
    if not is_input or declared.is_pooled_at_once(x_was):
        return 1
    stride = declared.stride_after(x_was, axis)
    return stride if stride > 1 else _power_of_two_in(x_was.shape[axis])


def _power_of_two_in(number: int) -> int:
    return max(number & -number, 1)


def _is_border(number: int, extent: int, *, is_even: bool) -> bool:
    """Whether an offset from an edge is too small to be a half or a quarter of the axis.

    `is_even` says that the other edge has the same.
    """
    return abs(number) <= 1 or abs(number) * (2 if is_even else 4) < extent


def _uncut(trace: Retrace, x: Value, axis: int, was: int, bound: int) -> int:
    """The bound of a crop that cut nothing. Where it was meant to cut, it is refused.

    A model that pads an odd input and crops the result back has both folded away at an even size.
    At an odd size, its tensor is then no longer the multiple of the input that it was.
    """
    size = x.shape[axis]
    for root in trace.freed_roots(x, axis):
        input_was, input_size = trace.input_sizes[root]
        is_sole = len(trace.lineage.roots(x, axis)) == 1
        if is_sole and was % input_was == 0 and size * input_was != was * input_size:
            trace.refuse(f"its bound {bound}, which cut nothing off an axis of {was},")
    if size != was:
        trace.note(f"its bound {bound} on axis {axis} cut nothing, and still cuts nothing")
    return size if bound > 0 else -size
