"""Resizing and warping."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from math import floor, prod
from typing import Any

import numpy as np

from tilert.dtypes import FLOAT32, kind
from tilert.formats import limits
from tilert.formats.importer import forwards
from tilert.formats.onnx.operators import windows
from tilert.formats.onnx.operators.windows import channels_first, channels_last
from tilert.formats.onnx.registry import Context, imports
from tilert.graph.core import Value
from tilert.kernels.window import Slide
from tilert.lowering import compose, resizing, warping
from tilert.lowering.functions import widened
from tilert.lowering.indexing import positions
from tilert.lowering.resizing import HALF, UNCROPPED, Method, fraction
from tilert.model import any_size
from tilert.ops.base import common_type, require
from tilert.ops.regions import RoiAlign
from tilert.ops.windowed import window_outputs
from tilert.sizes import applied, as_size, is_free


@imports("Resize")
def resize(
    context: Context,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    if context.opset < 11:
        return upsample(context, x, roi, mode=mode)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    coordinates = "align_corners" if crops else coordinate_transformation_mode
    method = Method(
        mode, coordinates, nearest_mode, cubic_coeff_a, bool(antialias), bool(exclude_outside)
    )
    found = compose.axes_of(range(x.rank) if axes is None else axes, x.rank)
    edges, factors, wanted = _numbers(context, roi if crops else None, scales, sizes)
    require(bool(factors) != bool(wanted), "it needs either scales or sizes")
    if factors:
        ratios, new = _scaled(x, found, factors)
    else:
        ratios, new = _fitted(x, found, wanted, keep_aspect_ratio_policy)
    require(len(edges) in (0, 2 * len(found)), f"its roi must have {2 * len(found)} values")
    pairs = list(zip(edges, edges[len(found) :], strict=False))
    boxes = dict(zip(found, pairs or [UNCROPPED] * len(found), strict=True)) if crops else None

    def lower(ratios: dict[int, Fraction], new: dict[int, int]) -> Value:
        if not crops:
            # A scale such as 1.03 may leave a size as it is. ONNX Runtime and PyTorch then copy:
            # the whole tensor if no size changes, and with antialiasing each such axis.
            changed = {axis: size for axis, size in new.items() if size != x.shape[axis]}
            new = changed if antialias or not changed else new
        return resizing.resize(x, new, method, scales=ratios, crops=boxes, fill=extrapolation_value)

    given = scales if factors else sizes
    return _following_sizes(x, given, ratios, new, lower, by_scale=bool(factors))


@imports("Upsample")
def upsample(
    context: Context,
    x: Value,
    factors: Value | None = None,
    *,
    mode: str = "nearest",
    scales: Sequence[float] = (),
) -> Value:
    given = list(map(fraction, scales)) if factors is None else _numbers(context, factors)[0]

    def lower(ratios: dict[int, Fraction], sizes: dict[int, int]) -> Value:
        y = x
        if tuple(sizes.values()) != x.shape:  # or ONNX Runtime copies, as in `resize`
            for rounding, shrinks in (("ceil", True), ("floor", False)):
                some = {axis: size for axis, size in sizes.items() if (ratios[axis] < 1) == shrinks}
                y = resizing.resize(y, some, Method(mode, "asymmetric", rounding), scales=ratios)
        return y

    return _following_sizes(x, factors, *_scaled(x, range(x.rank), given), lower, by_scale=True)


def _numbers(context: Context, *given: Value | None) -> list[list[Any]]:
    """The integers or Fractions in each, all read at once. One that is left out is empty."""
    are_numbers = all(x is None or kind(x.dtype) in "fiu" for x in given)
    require(are_numbers, "its scales and sizes must be numbers")
    lists = (numbers or () for numbers in context.contents(*given))
    return [[fraction(n) if isinstance(n, float) else n for n in numbers] for numbers in lists]


def _scaled(
    x: Value, axes: Sequence[int], factors: Sequence[Fraction]
) -> tuple[dict[int, Fraction], dict[int, int]]:
    """The scale and the new size of each axis."""
    valid = len(factors) == len(axes) and min(factors, default=1) > 0
    require(valid, f"it needs {len(axes)} positive scales")
    ratios = dict(zip(axes, map(Fraction, factors), strict=True))
    return ratios, {
        axis: _scaled_size(x.shape[axis], *r.as_integer_ratio()) for axis, r in ratios.items()
    }


def _scaled_size(extent: int, outputs: int, inputs: int) -> int:
    """A whole scale rounds nothing, so the size stays a plain formula of a free one."""
    if inputs == 1:
        return extent * outputs
    if is_free(extent):
        return applied(_scaled_size, extent, outputs, inputs)
    return floor(_product(extent, Fraction(outputs, inputs)))


def _product(extent: int, scale: Fraction) -> Fraction:
    """A size times a scale, rounded as ONNX Runtime's float32 arithmetic rounds it.

    22 times float32(26 / 22) is just below 26, so the rest of the model expects 25 cells. Sizes
    that float32 cannot hold are multiplied exactly.
    """
    if extent > 2**24 or extent * scale > 2**24:
        return extent * scale
    return Fraction(float(np.float32(extent) * np.float32(float(scale))))


def _fitted(
    x: Value, axes: Sequence[int], wanted: Sequence[int], policy: str
) -> tuple[dict[int, Fraction], dict[int, int]]:
    require(len(wanted) == len(axes) and all(n >= 0 for n in wanted), f"it needs {len(axes)} sizes")
    sizes = dict(zip(axes, map(as_size, wanted), strict=True))
    if policy == "stretch":
        return {}, sizes
    ratios = {axis: Fraction(size, x.shape[axis]) for axis, size in sizes.items() if x.shape[axis]}
    require(policy in ("not_larger", "not_smaller"), f'it has no policy "{policy}"')
    ratio = (min if policy == "not_larger" else max)(ratios.values(), default=HALF)
    sizes = {axis: floor(_product(x.shape[axis], ratio) + HALF) for axis in axes}
    return dict.fromkeys(axes, ratio), sizes


def _following_sizes(
    x: Value,
    given: Value | None,
    ratios: dict[int, Fraction],
    sizes: dict[int, int],
    lower: Callable[[dict[int, Fraction], dict[int, int]], Value],
    *,
    by_scale: bool,
) -> Value:
    """Calls `lower` with the scales and the sizes, once `any_size` has had its say.

    `given` is the input that holds the scales, or the sizes.
    """

    def with_sizes(new: dict[int, int]) -> Value:
        followed = [axis for axis in new if new[axis] != sizes[axis] and x.shape[axis]]
        return lower(ratios | {axis: Fraction(new[axis], x.shape[axis]) for axis in followed}, new)

    is_stored = any_size.stored(given, len(sizes))
    return any_size.resize(x, sizes, is_stored, with_sizes, ratios if by_scale else None)


_MODES: dict[str, warping.Mode] = {
    "nearest": "nearest",
    "linear": "linear",
    "bilinear": "linear",
    "cubic": "cubic",
    "bicubic": "cubic",
}


@imports("GridSample")
def grid_sample(
    _: Context,
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    rank = x.rank - 2
    fits = rank > 0 and grid.rank == x.rank and grid.shape[:: rank + 1] == (x.shape[0], rank)
    require(fits, "its grid must have a coordinate for each spatial axis, and the input's batch")
    common_type("f", grid.spec)
    outsides: dict[str, warping.Outside] = {
        "zeros": "zeros",
        "border": "edge",
        "reflection": "reflect" if align_corners else "symmetric",
    }
    require(mode in _MODES, f'its mode cannot be "{mode}"')
    require(padding_mode in outsides, f'its padding_mode cannot be "{padding_mode}"')
    image = channels_last(x)
    if _MODES[mode] != "nearest":
        limits.count_nodes(x.graph, (4 if _MODES[mode] == "cubic" else 2) ** rank)
        image = widened(image if kind(x.dtype) == "f" else compose.cast(image, FLOAT32))
        grid = compose.cast(grid, image.dtype)
    coordinates = {}
    for axis, unit in enumerate(reversed(compose.split_evenly(widened(grid), rank, -1)), 1):
        extent = image.shape[axis]
        scaled = (unit + 1) / 2 * (extent - 1) if align_corners else ((unit + 1) * extent - 1) / 2
        coordinates[axis] = scaled
    y = warping.sample(image, coordinates, _MODES[mode], outsides[padding_mode])
    return channels_first(compose.cast(y, x.dtype))


@imports("AffineGrid")
def affine_grid(context: Context, theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    sizes = context.integers(size)
    rank = len(sizes) - 2
    fits = rank > 0 and theta.shape == (sizes[0], rank, rank + 1)
    require(fits, f"its matrices do not suit a size of {sizes}")
    common_type("f", theta.spec)
    shape, matrices = (sizes[0], *sizes[2:], rank), widened(theta)
    columns = compose.split_evenly(matrices, rank + 1, -1)
    *factors, grid = (compose.reshape(c, (sizes[0], *[1] * rank, rank)) for c in columns)
    for axis, factor in enumerate(reversed(factors), 1):
        cell, extent = positions(context.graph, shape, axis, matrices.dtype), shape[axis]
        if align_corners:  # ONNX Runtime aligns a lone cell with the last corner.
            unit = cell * 2 / (extent - 1) if extent > 1 else cell + 2
        else:
            unit = (cell * 2 + 1) / extent
        grid = grid + factor * (unit - 1)
    return compose.cast(grid, theta.dtype)


@imports("RoiAlign")
def roi_align(
    context: Context,
    x: Value,
    rois: Value,
    images: Value,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
) -> Value:
    default = "half_pixel" if context.opset >= 16 else "output_half_pixel"
    coordinates = coordinate_transformation_mode or default
    require(coordinates in ("half_pixel", "output_half_pixel"), f'it has no mode "{coordinates}"')
    require(mode in ("avg", "max"), f'its mode cannot be "{mode}"')
    require(rois.shape[1:] == (4,), "its regions must be rows of four numbers")
    limits.check(sampling_ratio, limits.BIN_SAMPLES, "samples along a side of a bin")
    corners = widened(rois) * spatial_scale - (0.5 if coordinates == "half_pixel" else 0)
    start, end = (
        compose.sliced(corners, {1: cut}) for cut in (slice(1, None, -1), slice(3, 1, -1))
    )
    lengths = compose.clip(end - start, None if coordinates == "half_pixel" else 1)
    op = RoiAlign(
        "max" if mode == "max" else "average", (output_height, output_width), sampling_ratio
    )
    y = context.graph.add(
        op, widened(channels_last(x)), compose.concat([start, lengths], 1), images
    )
    return channels_first(compose.cast(y, x.dtype))


@imports("DeformConv")
@forwards(windows.read_window, without=("auto_pad",))
def deform_conv(
    context: Context,
    x: Value,
    w: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **attributes: Any,
) -> Value:
    """Samples each tap's cell, then convolves over the list of taps."""
    window = windows.read_window(x, w.shape[2:], **attributes)
    image, graph = widened(channels_last(x)), context.graph
    pixels, channels = window_outputs(window, image.spec), x.shape[1]
    sizes, rank = tuple(slide.size for slide in window), len(window)
    taps = prod(sizes)
    require(w.shape[2:] == sizes, f"its filter does not match a window of {sizes}")
    divides = offset_group > 0 and channels % offset_group == 0
    require(divides, f"{channels} channels do not divide into {offset_group} groups")

    def by_tap(given: Value, name: str, count: int) -> Value:
        """As (*pixels, taps, groups, count)."""
        shape = (pixels[0], offset_group * taps * count, *pixels[1:])
        require(given.shape == shape, f"its {name} must have shape {shape}")
        split = compose.reshape(channels_last(given), (*pixels, offset_group, taps, count))
        return widened(compose.move_axis(split, -2, -3))

    coordinates = {}
    shifts = compose.split_evenly(by_tap(offsets, "offsets", rank), rank, -1)
    for axis, (slide, shift) in enumerate(zip(window, shifts, strict=True), 1):
        start = positions(graph, shift.shape, axis, image.dtype) * slide.stride - slide.before
        tap = compose.expand(positions(graph, sizes, axis - 1, image.dtype), sizes)
        coordinates[axis] = start + compose.reshape(tap, (taps, 1, 1)) * slide.dilation + shift
    grouped = (*image.shape[:-1], 1, offset_group, channels // offset_group)
    cells = warping.sample(compose.reshape(image, grouped), coordinates, "linear", "zeros")
    if mask is not None:
        cells = cells * by_tap(mask, "mask", 1)
    cells = compose.reshape(cells, (pixels[0], prod(pixels[1:]), taps, channels))
    filters = compose.reshape(widened(channels_last(w)), (w.shape[0], 1, taps, w.shape[1]))
    y = compose.conv(cells, filters, (Slide(), Slide(taps)), group)
    y = compose.cast(compose.reshape(y, (*pixels, w.shape[0])), x.dtype)
    return channels_first(windows.add_bias(y, bias))
