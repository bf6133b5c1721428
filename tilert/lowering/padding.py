"""Padding and repeating tensors."""

from collections.abc import Sequence
from typing import Any, cast, get_args

from tilert.dtypes import zero_of
from tilert.graph.core import Value, constant_like
from tilert.kernels.sampling import Border, Extension
from tilert.lowering import compose
from tilert.ops.base import replace_at, require
from tilert.ops.resampling import Pad, Resample
from tilert.sizes import as_size, is_free, length, sliced_range


def pad(
    x: Value, widths: Sequence[Sequence[int]], mode: str = "constant", fill: Any = None
) -> Value:
    """As `numpy.pad`, with (before, after) for each axis. Negative widths crop, before any padding.

    `fill` is a number or a Value of one element; by default 0, or the empty string.
    """
    modes = ("constant", *get_args(Border))
    require(mode in modes, f'its mode must be one of {", ".join(modes)}, not "{mode}"')
    paired = [len(sides) for sides in widths] == [2] * x.rank
    require(paired, f"it needs a width before and after each of {x.rank} axes")
    cuts, added = {}, []
    for axis, (extent, (before, after)) in enumerate(zip(x.shape, widths, strict=True)):
        before, after = as_size(before), as_size(after)
        size = extent + before + after
        require(size >= 0, f"it cannot remove {-before - after} of {extent} cells")
        if before >= 0 and after >= 0:
            added.append((before, after))
            continue
        cuts[axis] = slice(max(0, -before), max(0, extent + min(0, after)))
        head = min(size, max(0, before))
        added.append((head, size - head - length(sliced_range(extent, cuts[axis]))))
    x = compose.sliced(x, cuts)
    if mode != "constant":
        for axis, (before, after) in enumerate(added):
            x = _extend(x, axis, before, after, cast(Border, mode))
    elif any(is_free(width) or width for sides in added for width in sides):
        if not isinstance(fill, Value):
            fill = constant_like(x, zero_of(x.dtype) if fill is None else fill)
        require(fill.spec.size == 1, "it pads with a single value")
        x = x.graph.add(Pad(tuple(added)), x, compose.reshape(fill, ()))
    return x


def pad_axis(x: Value, axis: int, before: int, after: int, fill: Any = None) -> Value:
    """As `pad` with a constant, along one axis."""
    widths = replace_at(((0, 0),) * x.rank, compose.axis_of(axis, x.rank), (before, after))
    return pad(x, widths, fill=fill)


def tile(x: Value, repeats: Sequence[int]) -> Value:
    """Repeats `x` along each axis, as `numpy.tile` does."""
    valid = len(repeats) == x.rank and all(count >= 0 for count in repeats)
    require(valid, f"{list(repeats)} is not a count for each of {x.rank} axes")
    shape = [size * as_size(count) for size, count in zip(x.shape, repeats, strict=True)]
    for axis, size in enumerate(shape):
        if x.shape[axis] != 1:
            x = _extend(x, axis, 0, size - x.shape[axis], "wrap")
    return compose.expand(x, shape)


def _extend(x: Value, axis: int, before: int, after: int, border: Border) -> Value:
    """Continues `axis` by `before` and `after` cells, in the manner of `border`."""
    extent = x.shape[axis]
    size = before + extent + after
    if extent == 1 or size == extent:
        return compose.expand(x, replace_at(x.shape, axis, size))
    return x.graph.add(Resample(axis, Extension(extent, size, before, border)), x)
