"""Operators that ONNX once had as experimental, or never had, and that ONNX Runtime still runs.

ONNX has no schemas for them, so these signatures are all that a node is checked against.
"""

from collections.abc import Sequence

from tilert.formats.onnx.operators.shapes import slice_of
from tilert.formats.onnx.registry import Context, imports
from tilert.graph.core import Value, constant_like, elementwise
from tilert.graph.loops import ENDLESS
from tilert.lowering import activations, compose
from tilert.ops.base import common_type, require


@imports("Affine")
def affine(_: Context, x: Value, *, alpha: float = 1, beta: float = 0) -> Value:
    return x * alpha + beta


@imports("Scale")
def scaled(_: Context, x: Value, *, scale: float = 1) -> Value:
    return x * scale


@imports("ImageScaler")
def image_scaler(_: Context, x: Value, *, scale: float = 1, bias: Sequence[float] = ()) -> Value:
    require(x.rank == 4, "its input must be (batch, channels, height, width)")
    if not bias:
        return x * scale
    require(len(bias) == x.shape[1], f"it needs a bias for each of {x.shape[1]} channels")
    return x * scale + compose.reshape(constant_like(x, bias), (len(bias), 1, 1))


@imports("ScaledTanh")
def scaled_tanh(_: Context, x: Value, *, alpha: float, beta: float) -> Value:
    return elementwise("tanh", x * beta) * alpha


@imports("ParametricSoftplus")
def parametric_softplus(_: Context, x: Value, *, alpha: float, beta: float) -> Value:
    return activations.softplus(x * beta) * alpha


@imports("Crop")
def crop(context: Context, x: Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    """`scale` is the height and the width to keep, in place of the bottom and the right border."""
    require(x.rank == 4, "its input must be (batch, channels, height, width)")
    require(len(border) == 4 and len(scale) in (0, 2), "it needs 4 borders, and 2 sizes or none")
    require(min(*border, *scale) >= 0, "its borders and sizes may not be negative")
    left, top, right, bottom = border
    ends = [top + scale[0], left + scale[1]] if scale else [-bottom or ENDLESS, -right or ENDLESS]
    height, width = x.shape[2:]
    fits = top + bottom <= height and left + right <= width
    require(fits and (not scale or (ends[0] <= height and ends[1] <= width)), "it crops too much")
    return slice_of(context, x, starts=[top, left], ends=ends, axes=[2, 3])


@imports("DynamicSlice")
def dynamic_slice(
    context: Context, x: Value, starts: Value, ends: Value, axes: Value | None = None
) -> Value:
    common_type("i", starts.spec, ends.spec)
    return slice_of(context, x, starts, ends, axes)


@imports("MemcpyFromHost", "MemcpyToHost")
def copy_between_devices(_: Context, x: Value) -> Value:
    """ONNX Runtime leaves these in a model that it has optimised for a GPU."""
    return x
