"""Operators that change the number of an image's pixels."""

from functools import partial
from math import prod

from tilert.formats.tflite.operators.shapes import read_widths, zero_of
from tilert.formats.tflite.registry import OpContext, Sees, imports
from tilert.graph.core import Value
from tilert.kernels.sampling import Line, Nearest
from tilert.lowering import compose, padding, upsampling
from tilert.lowering.resizing import Method, resize
from tilert.model import any_size
from tilert.ops.base import require
from tilert.ops.resampling import Resample


@imports("RESIZE_BILINEAR", sees=Sees.OUTPUT_SCALE)
@imports("RESIZE_NEAREST_NEIGHBOR", sees=Sees.CELLS)
def resize_image(
    context: OpContext,
    x: Value,
    size: Value,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Value:
    mode = "linear" if context.operator.kind == "RESIZE_BILINEAR" else "nearest"
    if align_corners and half_pixel_centers:
        require(mode == "nearest", "it cannot align both corners and centres")
        lower = partial(_nearest_with_both_flags, x)
    elif align_corners or half_pixel_centers:
        coordinates = "align_corners" if align_corners else "half_pixel"
        lower = partial(resize, x, method=Method(mode, coordinates, "round_prefer_ceil"))
    else:
        lower = partial(resize, x, method=Method(mode, "asymmetric", "floor"))
    require(x.rank == 4 and size.spec.size == 2, "it needs an image, a height and a width")
    sizes = dict(enumerate(context.integers(size)[0], 1))
    return any_size.resize(x, sizes, any_size.stored(size, 2), lower)


def _nearest_with_both_flags(x: Value, sizes: dict[int, int]) -> Value:
    """Output i takes the pixel nearest to (i + 1/2) * step, with the step of aligned corners."""
    for axis, size in sizes.items():
        extent = x.shape[axis]
        require(min(size, extent) > 0, f"it cannot make {size} cells of {extent}")
        span, steps = (extent - 1, size - 1) if size > 1 else (extent, 1)
        line = Line(slope=2.0 * span, offset=float(span), divisor=2.0 * steps)
        x = x.graph.add(Resample(axis, Nearest(extent, size, line, "round_prefer_ceil")), x)
    return x


@imports("DEPTH_TO_SPACE", sees=Sees.CELLS)
def depth_to_space(_: OpContext, x: Value, *, block_size: int = 0) -> Value:
    return upsampling.depth_to_space(x, (block_size, block_size))


@imports("SPACE_TO_DEPTH", sees=Sees.CELLS)
def space_to_depth(_: OpContext, x: Value, *, block_size: int = 0) -> Value:
    return upsampling.space_to_depth(x, (block_size, block_size))


@imports("SPACE_TO_BATCH_ND", sees=Sees.RESCALED_CELLS)
def space_to_batch(context: OpContext, x: Value, block: Value, widths: Value) -> Value:
    """The place in the block becomes the slower part of the batch index."""
    sizes = _block(context, x, block)
    added = [(0, 0), *read_widths(context, widths, len(sizes)), (0, 0)]
    deep = upsampling.space_to_depth(padding.pad(x, added, fill=zero_of(context, x)), sizes)
    places = compose.reshape(deep, (*deep.shape[:-1], prod(sizes), x.shape[-1]))
    shape = (prod(sizes) * x.shape[0], *deep.shape[1:-1], x.shape[-1])
    return compose.reshape(compose.move_axis(places, -2, 0), shape)


@imports("BATCH_TO_SPACE_ND", sees=Sees.RESCALED_CELLS)
def batch_to_space(context: OpContext, x: Value, block: Value, crops: Value) -> Value:
    sizes = _block(context, x, block)
    batch = x.shape[0] // prod(sizes)
    places = compose.move_axis(compose.reshape(x, (prod(sizes), batch, *x.shape[1:])), 0, -2)
    deep = compose.reshape(places, (batch, *x.shape[1:-1], prod(sizes) * x.shape[-1]))
    removed = [(-before, -after) for before, after in read_widths(context, crops, len(sizes))]
    return padding.pad(upsampling.depth_to_space(deep, sizes), [(0, 0), *removed, (0, 0)])


def _block(context: OpContext, x: Value, block: Value) -> list[int]:
    (sizes,) = context.integers(block)
    valid = len(sizes) == x.rank - 2 and min(sizes, default=0) > 0
    require(valid, f"{sizes} is not a block size for each spatial axis")
    return sizes
