"""The functions that lower the builder's nodes, and the table that finds them by operator name.

Each takes the node's inputs as Values, and as keywords the settings that the user gave.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import index
from typing import Any

import numpy as np

from tilert.builder import nesting
from tilert.dtypes import BOOL, FLOAT64, TEXT, DType, kind, working_type
from tilert.errors import ModelError
from tilert.graph.core import Value, elementwise
from tilert.kernels.window import Slide, Window
from tilert.lowering import compose, functions, resizing
from tilert.lowering.padding import pad as padded
from tilert.model import any_size
from tilert.ops.base import TensorSpec, require
from tilert.ops.dummy import Dummy
from tilert.ops.reductions import Reducer
from tilert.ops.text import ReduceJoin
from tilert.ops.windowed import PoolKind
from tilert.region import Shape
from tilert.sizes import Size, as_size


def integer(value: Any, what: str) -> int:
    try:
        return as_size(value) if isinstance(value, Size) else index(value)
    except TypeError:
        raise ModelError(f"{what} must be a whole number, not {value!r}") from None


def integers(values: Any, what: str) -> Shape:
    """Whole numbers from one number or a sequence. `what` names one of them in an error."""
    is_sequence = hasattr(values, "__len__") and getattr(values, "ndim", 1) > 0
    return tuple(integer(value, what) for value in (values if is_sequence else [values]))


def as_dtype(dtype: Any) -> DType:
    try:
        found = TEXT if isinstance(dtype, str) and dtype == "string" else np.dtype(dtype)
    except (TypeError, ValueError):
        raise ModelError(f"{dtype!r} is not a type") from None
    require(kind(found) != "?", f"tensors cannot have the type {found}")
    return TEXT if kind(found) == "t" else found.newbyteorder("=")


def optional_axes(axis: Any) -> Shape | None:
    return None if axis is None else integers(axis, "an axis")


def pair(value: Any, what: str) -> Shape:
    numbers = integers(value, what)
    require(len(numbers) in (1, 2), f"{what} must be a number or a pair, not {value!r}")
    return (numbers * 2)[:2]


def require_image(x: Value) -> None:
    require(x.rank == 4, f"its input must be (batch, height, width, channels), not {x.shape}")


def image_window(x: Value, size: Any, stride: Any, dilation: Any, padding: Any) -> Window:
    require_image(x)
    settings = pair(size, "window"), pair(stride, "stride"), pair(dilation, "dilation")
    require(min(map(min, settings)) > 0, "window sizes, strides and dilations must be at least 1")
    slides = [Slide(*axis) for axis in zip(*settings, strict=True)]
    expected = 'padding must be "same", "valid" or ((top, bottom), (left, right))'
    if isinstance(padding, str):
        require(padding.lower() in ("same", "valid"), f"{expected}, not {padding!r}")
        if padding.lower() == "valid":
            return tuple(slides)
        return tuple(slide.same(size) for slide, size in zip(slides, x.shape[1:3], strict=True))
    pads = [integers(side, "padding") for side in padding] if hasattr(padding, "__len__") else []
    require([len(sides) for sides in pads] == [2, 2], f"{expected}, not {padding!r}")
    return tuple(s._replace(before=p[0], after=p[1]) for s, p in zip(slides, pads, strict=True))


def activate(x: Value, *, activation: str | None) -> Value:
    if activation == "relu":
        return elementwise("relu", x)
    bounds = {None: (None, None), "relu6": (0, 6), "relu1": (-1, 1)}
    known = 'None, "relu", "relu6" or "relu1"'
    require(activation in list(bounds), f"activation must be {known}, not {activation!r}")
    return compose.clip(x, *bounds[activation])


def convolution(
    x: Value,
    filters: Value,
    bias: Value | None = None,
    *,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int | None,
    activation: str | None,
) -> Value:
    """The convolution is depthwise if `groups` is None."""
    require(filters.rank == 4, f"its filter must have 4 axes, not shape {filters.shape}")
    window = image_window(x, filters.shape[1:3], stride, dilation, padding)
    if groups is None:
        y = compose.depthwise(x, filters, window)
    else:
        y = compose.conv(x, filters, window, integer(groups, "groups"))
    if bias is not None:
        require(bias.shape == y.shape[-1:], f"its bias must have shape {y.shape[-1:]}")
        y = y + bias
    return activate(y, activation=activation)


def pooling(
    x: Value, *, kind: PoolKind, window: Any, stride: Any, padding: Any, activation: str | None
) -> Value:
    slides = image_window(x, window, window if stride is None else stride, 1, padding)
    return activate(compose.pool(x, kind, slides), activation=activation)


def arithmetic(*operands: Value, function: str) -> Value:
    return compose.matmul(*operands) if function == "matmul" else elementwise(function, *operands)


def divide(a: Value, b: Value) -> Value:
    """As in NumPy, the quotient of integers is float64."""
    if all(kind(x.dtype) in "iub" or x.dtype == FLOAT64 for x in (a, b)):
        a, b = compose.cast(a, FLOAT64), compose.cast(b, FLOAT64)
    return a / b


def clip(x: Value, *bounds: Value, has_low: bool) -> Value:
    """`bounds` holds only those that were given, so `has_low` tells which a single one is."""
    return compose.clip(x, *bounds) if has_low else compose.clip(x, None, *bounds)


def where(condition: Value, x: Value, y: Value) -> Value:
    return functions.where(compose.cast(condition, BOOL), x, y)


def sliced(x: Value, *, key: Any) -> Value:
    """NumPy's basic indexing: by integers, slices, None and one ellipsis."""
    items = list(key) if isinstance(key, tuple) else [key]
    ellipses = [place for place, item in enumerate(items) if item is ...]
    spare = x.rank - sum(item is not None and item is not ... for item in items)
    require(len(ellipses) <= 1, "an index may have one ellipsis")
    require(spare >= 0, f"the index has {x.rank - spare} axes, and the value {x.rank}")
    place = ellipses[0] if ellipses else len(items)
    items[place : place + 1] = [slice(None)] * spare
    cuts, kept = dict[int, slice](), list[int | None]()
    for item in items:
        if item is None:
            kept.append(None)
        elif isinstance(item, slice):
            kept.append(len(cuts))
            ends = (
                n if n is None else integer(n, "a slice's end")
                for n in (item.start, item.stop, item.step)
            )
            cuts[len(cuts)] = slice(*ends)
        else:
            require(not isinstance(item, bool | np.bool_), "an index may not be a boolean")
            cell, size = integer(item, "an index"), x.shape[len(cuts)]
            require(-size <= cell < size, f"index {cell} is out of range for {size} cells")
            cuts[len(cuts)] = slice(cell, cell + 1 or None)
    y = compose.sliced(x, cuts)
    return compose.reshape(y, [1 if axis is None else y.shape[axis] for axis in kept])


def split(x: Value, *, num_splits: Any, size_splits: Any, axis: Any) -> list[Value]:
    require(num_splits is not None or size_splits is not None, "it needs num_splits or size_splits")
    axis = integer(axis, "axis")
    if size_splits is None:
        return compose.split_evenly(x, integer(num_splits, "num_splits"), axis)
    sizes = integers(size_splits, "a size")
    agree = num_splits is None or integer(num_splits, "num_splits") == len(sizes)
    require(agree, f"num_splits is {num_splits}, but there are {len(sizes)} sizes")
    return compose.split(x, sizes, axis)


def concat(*values: Value, axis: Any) -> Value:
    return compose.concat(values, integer(axis, "axis"))


def softmax(x: Value, *, axis: Any) -> Value:
    return compose.softmax(x, integer(axis, "axis"))


def reshape(x: Value, *, shape: Any) -> Value:
    sizes = integers(shape, "a size")
    return any_size.reshape(x, sizes, [True] * len(sizes))


def transpose(x: Value, *, axes: Any) -> Value:
    return compose.transpose(x, optional_axes(axes))


def reduction(x: Value, *, reducer: Reducer, axis: Any, keepdims: bool) -> Value:
    """As in NumPy, the sum of narrow integers is 64 bits wide, and their mean is float64."""
    if reducer in ("sum", "mean") and kind(x.dtype) in "iub":
        wide = FLOAT64 if reducer == "mean" else x.dtype.type(0).sum().dtype
        x = compose.cast(x, wide)
    return compose.reduce(x, reducer, optional_axes(axis), keep=keepdims)


def deviation(x: Value, *, axis: Any, keepdims: bool) -> Value:
    dtype = x.dtype if kind(x.dtype) == "f" else FLOAT64
    x, axes = compose.cast(x, working_type(dtype)), optional_axes(axis)
    centred = x - compose.reduce(x, "mean", axes)
    variance = compose.reduce(centred * centred, "mean", axes, keep=keepdims)
    return compose.cast(elementwise("sqrt", variance), dtype)


def argmax(x: Value, *, axis: Any, keepdims: bool) -> Value:
    if axis is not None:
        return functions.locate(x, integer(axis, "axis"), largest=True, keep=keepdims)
    index = functions.locate(compose.reshape(x, [x.spec.size]), 0, largest=True)
    return compose.with_rank(index, x.rank if keepdims else 0)


def pad(x: Value, fill: Value | None = None, *, pad_width: Any, mode: str) -> Value:
    try:
        sides = np.broadcast_to(pad_width, (x.rank, 2)).tolist()
    except ValueError:
        raise ModelError(
            f"{pad_width!r} is not (before, after) for each of {x.rank} axes"
        ) from None
    pairs = [integers(pair, "a width") for pair in sides]
    require(min(map(min, pairs), default=0) >= 0, f"widths may not be negative: {pad_width!r}")
    require(fill is None or mode == "constant", f'the mode "{mode}" takes no constant_values')
    require(fill is None or fill.spec.size == 1, "constant_values must be one value")
    return padded(x, pairs, mode, fill)


def resize(x: Value, *, size: Any, mode: str) -> Value:
    require_image(x)
    known = 'mode must be "nearest", "bilinear" or "bicubic"'
    modes = ["nearest", "linear", "bilinear", "cubic", "bicubic"]
    require(mode in modes, f"{known}, not {mode!r}")
    method = resizing.Method(mode.removeprefix("bi"), "half_pixel", "round_prefer_ceil")
    sizes = dict(enumerate(pair(size, "size"), 1))
    return any_size.resize(x, sizes, [True, True], lambda new: resizing.resize(x, new, method))


def reduce_join(x: Value, *, axis: Any, separator: Any, keep_dims: bool) -> Value:
    require(isinstance(separator, str | bytes), f"separator must be text, not {separator!r}")
    given = optional_axes(axis)
    axes = compose.axes_of(range(x.rank)[::-1] if given is None else given, x.rank)
    joined = x.graph.add(ReduceJoin(axes, separator), x)
    return joined if keep_dims else compose.squeeze(joined, axes)


def dummy(x: Value, *, shape: Sequence[int]) -> Value:
    return x.graph.add(Dummy(TensorSpec(integers(shape, "a size"), x.dtype)), x)


def custom(*inputs: Value, op: Any) -> Any:
    """`op` is what `tilert.custom_op` returned."""
    return op.lower(*inputs)


_PYTHON_OPERATORS = "add", "subtract", "multiply", "matmul", "negative", "less", "less_equal"
_FUNCTIONS = "relu", "tanh", "logistic", "sqrt", "round"

LOWERINGS: dict[str, Callable[..., Any]] = {
    **{op: partial(arithmetic, function=op) for op in (*_PYTHON_OPERATORS, *_FUNCTIONS)},
    **{op: partial(reduction, reducer=op) for op in ("sum", "mean", "max", "min")},
    **{f"{pool}_pool2d": partial(pooling, kind=pool) for pool in ("average", "l2", "max")},
    **{lower.__name__: lower for lower in (concat, pad, reshape, split, transpose)},
    **{lower.__name__: lower for lower in (argmax, clip, custom, divide, dummy, softmax, where)},
    "call": nesting.lower,
    "cast": compose.convert,
    "conv2d": convolution,
    "depthwise_conv2d": partial(convolution, groups=None),
    "reduce_join": reduce_join,
    "relu6": partial(activate, activation="relu6"),
    "resize2d": resize,
    "slice": sliced,
    "std": deviation,
}
"""The function that lowers each operator, by the `op` that a visitor sees.

Stored pickles hold these names and those of the functions' keywords, so neither may change.
"""
