"""Norms."""

from collections.abc import Sequence
from math import inf

from tilert.dtypes import working_type
from tilert.errors import UnsupportedError
from tilert.formats.onnx.registry import Context, imports
from tilert.formats.onnx.tensors import dtype_of
from tilert.graph.core import Value, elementwise
from tilert.lowering import compose, norms
from tilert.lowering.compose import cast
from tilert.lowering.functions import where, widened
from tilert.ops.base import common_type, require
from tilert.ops.movers import Reshape


@imports("BatchNormalization")
def batch_normalization(
    context: Context,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Value | list[Value]:
    if context.output_count > 1 and context.opset < 14:
        raise UnsupportedError("batch normalisation in training mode before opset 14")
    wide = _working(x)
    shape = x.shape[1 : 2 if spatial else None] or (1,)
    factor, shift, *stored = (_fitted(item, shape, wide) for item in (scale, bias, mean, variance))
    if not training_mode:
        factor = factor / elementwise("sqrt", stored[1] + epsilon)
        return cast(wide * factor + (shift - stored[0] * factor), x.dtype)
    found_mean, deviation, found_variance = norms.centred(wide, [0, *range(2, x.rank)])
    y = deviation * (factor * norms.inverse_deviation(found_variance, epsilon)) + shift
    pairs = zip(stored, (found_mean, found_variance), strict=True)
    running = (old * momentum + new * (1 - momentum) for old, new in pairs)
    return [cast(y, x.dtype), *(cast(compose.reshape(item, shape), mean.dtype) for item in running)]


@imports("InstanceNormalization")
def instance_normalization(
    _: Context, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> Value:
    require(x.rank >= 2, "its input needs a batch axis and a channel axis")
    batch, groups = x.shape[:2]
    # Exporters write a group norm as this operator between two reshapes. Normalising the image
    # itself keeps it local, and the reshape at the end cancels against theirs.
    image = x.inputs[0] if isinstance(x.op, Reshape) and x.spec.size else x
    if image.rank < 3 or image.shape[0] != batch or image.shape[1] % max(groups, 1):
        image = x
    return compose.reshape(_group_norm(image, groups, groups, scale, bias, epsilon), x.shape)


@imports("GroupNormalization")
def group_normalization(
    context: Context,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    require(x.rank >= 2, "its input needs a batch axis and a channel axis")
    per_group = context.opset < 21 and scale.shape == (num_groups,)
    count = num_groups if per_group else x.shape[1]
    return cast(
        _group_norm(_working(x, stash_type), num_groups, count, scale, bias, epsilon), x.dtype
    )


def _group_norm(
    x: Value, groups: int, count: int, scale: Value, bias: Value, epsilon: float
) -> Value:
    """`scale` and `bias` have `count` elements, each for an equal run of channels."""
    wide = _working(x)
    if not x.spec.size:
        return x
    mean, variance = norms.group_moments(wide, groups)

    def per_channel(parameter: Value) -> Value:
        require(parameter.shape == (count,), f"its scale and bias must have shape ({count},)")
        if count != x.shape[1]:
            runs = compose.expand(compose.unsqueeze(parameter, [1]), (count, x.shape[1] // count))
            parameter = compose.reshape(runs, x.shape[1:2])
        return _fitted(parameter, x.shape[1:2], wide)

    factor = per_channel(scale) * norms.inverse_deviation(variance, epsilon)
    return cast((wide - mean) * factor + per_channel(bias), x.dtype)


@imports("LayerNormalization")
def layer_normalization(
    _: Context,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Value, Value, Value]:
    wide, stash = _working(x, stash_type), dtype_of(stash_type)
    y, mean, inverse = norms.layer_norm(wide, _axes_from(axis, x), epsilon)
    y = y * _stretchable(scale, wide)
    y = y if bias is None else y + _stretchable(bias, wide)
    return cast(y, x.dtype), cast(mean, stash), cast(inverse, stash)


@imports("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(
    _: Context,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Value, Value]:
    """Only ONNX Runtime's older name for it has the second output."""
    wide = _working(x, stash_type)
    mean_square = compose.reduce(wide * wide, "mean", _axes_from(axis, x))
    inverse = norms.inverse_deviation(mean_square, epsilon)
    y = wide * inverse * _stretchable(scale, wide)
    return cast(y, scale.dtype), cast(inverse, dtype_of(stash_type))


@imports("MeanVarianceNormalization")
def mean_variance_normalization(
    _: Context,
    x: Value,
    *,
    axes: Sequence[int] = (0, 2, 3),
    epsilon: float = 1e-9,
    across_channels: int = 0,
    normalize_variance: int = 1,
) -> Value:
    """The last two attributes are those of the experimental operator, before opset 9."""
    axes = (0, 1, 2, 3) if across_channels else axes or range(x.rank)
    deviation, variance = norms.centred(_working(x), axes)[1:]
    if not normalize_variance:
        return cast(deviation, x.dtype)
    return cast(deviation / (elementwise("sqrt", variance) + epsilon), x.dtype)


@imports("LpNormalization")
def lp_normalization(_: Context, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    require(p in (1, 2), f"p must be 1 or 2, not {p}")
    wide = _working(x)
    # In units of the largest value, the sum can neither overflow nor vanish.
    peak = compose.reduce(elementwise("abs", wide), "max", [axis])
    unit = wide / where(elementwise("and", peak > 0, peak < inf), peak, 1)
    total = compose.reduce(elementwise("abs", unit) if p == 1 else unit * unit, "sum", [axis])
    length = total if p == 1 else elementwise("sqrt", total)
    return cast(unit / compose.clip(length, 1), x.dtype)  # only a row of zeros is shorter than 1


@imports("LRN")
def local_response(
    _: Context, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Value:
    require(size > 0, f"its size must be positive, not {size}")
    last = compose.move_axis(x, 1, -1)
    y = norms.local_response(
        last, (size - 1) // 2, size // 2, bias=bias, alpha=alpha / size, beta=beta
    )
    return compose.move_axis(y, -1, 1)


def _working(x: Value, stash_type: int = 1) -> Value:
    """In its own working type, or in that of `stash_type` if that is wider."""
    common_type("f", x.spec)
    stash, wide = working_type(dtype_of(stash_type)), widened(x)
    common_type("f", x.spec._replace(dtype=stash))
    return cast(x, stash) if stash.itemsize > wide.dtype.itemsize else wide


def _axes_from(axis: int, x: Value) -> range:
    return range(x.rank if axis == x.rank else compose.axis_of(axis, x.rank), x.rank)


def _fitted(parameter: Value, shape: tuple[int, ...], x: Value) -> Value:
    """A parameter of `shape`, with the type of `x` and lined up with its axes from the second."""
    require(parameter.shape == shape, f"its parameters must have shape {shape}")
    return compose.reshape(cast(parameter, x.dtype), shape + (1,) * (x.rank - 1 - len(shape)))


def _stretchable(parameter: Value, x: Value) -> Value:
    require(compose.stretches(parameter, x.shape), f"its scale and bias must stretch to {x.shape}")
    return cast(parameter, x.dtype)
