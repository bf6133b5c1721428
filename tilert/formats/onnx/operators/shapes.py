"""Constants, and operators that rearrange a tensor."""

from collections.abc import Sequence
from math import prod

from tilert.dtypes import FLOAT32, FLOAT64, INT64, TEXT, kind
from tilert.errors import ModelError
from tilert.formats.onnx.registry import Context, imports
from tilert.graph.constant import Constant
from tilert.graph.core import Value, elementwise
from tilert.lowering import compose, padding
from tilert.lowering.functions import where
from tilert.lowering.moving_slices import moving_slice
from tilert.model import any_size
from tilert.ops.base import broadcast_shapes, common_type, require
from tilert.ops.indexing import Range
from tilert.region import ceil_div

OPEN_ENDS = (2**31 - 1, 2**63 - 1)
"""ONNX Runtime reads these ends of a Slice as "to the end", even where the step goes backwards."""


def listed(context: Context, *given: Value | Sequence[int] | None) -> list[Sequence[int] | None]:
    """The integers in each input or attribute, all read at once. None stays None."""
    tensors = [item for item in given if isinstance(item, Value)]
    require(all(kind(x.dtype) in "iu" for x in tensors), "its sizes and axes must be integers")
    return context.contents(*given)


def scalar(x: Value, name: str) -> Value:
    require(x.spec.size == 1, f"its {name} must be a single value")
    return compose.reshape(x, ())


@imports("Constant")
def constant(
    context: Context,
    *,
    value: Constant | None = None,
    sparse_value: Constant | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
    value_string: str | None = None,
    value_strings: Sequence[str] | None = None,
) -> Value:
    forms = [
        (value, None),
        (sparse_value, None),
        (value_float, FLOAT32),
        (value_floats, FLOAT32),
        (value_int, INT64),
        (value_ints, INT64),
        (value_string, TEXT),
        (value_strings, TEXT),
    ]
    given = [form for form in forms if form[0] is not None]
    require(len(given) == 1, "it needs exactly one value")
    return context.graph.constant(*given[0])


@imports("ConstantOfShape")
def constant_of_shape(context: Context, shape: Value, *, value: Constant | None = None) -> Value:
    fill = context.graph.constant(0 if value is None else value, FLOAT32)
    return compose.expand(scalar(fill, "value"), context.integers(shape))


@imports("Shape")
def shape_of(context: Context, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    sizes = context.graph.size_constant(x.shape[start:end])
    return any_size.shape_of(x, range(x.rank)[start:end], sizes)


@imports("Size")
def size_of(context: Context, x: Value) -> Value:
    return any_size.shape_of(x, range(x.rank), context.graph.size_constant(x.spec.size))


@imports("Range")
def range_of(
    context: Context, start: Value, limit: Value, delta: Value, *, stash_type: int = 1
) -> Value:
    """Elements are computed in 64 bits, which is at least what any `stash_type` asks for."""
    start, limit, delta = scalar(start, "start"), scalar(limit, "limit"), scalar(delta, "delta")
    if kind(common_type("fiu", start.spec, limit.spec, delta.spec)) == "f":
        return context.graph.add(Range(_real_steps(context, start, limit, delta)), start, delta)
    (first,), (last,), (step,) = context.graph.read_cells(start, limit, delta)
    require(step != 0, "its delta may not be 0")
    return context.graph.add(Range(max(0, ceil_div(last - first, step))), start, delta)


def _real_steps(context: Context, *bounds: Value) -> int:
    """The length of a range of floats. Only that is read, since only an integer can stay free."""
    first, last, step = (compose.cast(x, FLOAT64) for x in bounds)
    steps = elementwise("ceil", (last - first) / step)
    is_finite = elementwise("abs", steps) < 2.0**62
    (count,) = context.integers(compose.cast(where(is_finite, compose.clip(steps, 0), -1), INT64))
    if count < 0:
        start, limit, delta = (array.item() for array in context.graph.read(*bounds))
        require(delta != 0, "its delta may not be 0")
        raise ModelError(f"it cannot count from {start} to {limit} by {delta}")
    return count


@imports("Identity")
def identity(_: Context, x: Value) -> Value:
    return x


@imports("Reshape")
def reshape(context: Context, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = context.integers(shape)
    is_stored = any_size.stored(shape, len(sizes))
    if not allowzero:
        require(0 not in sizes[x.rank :], f"{sizes} copies the size of an axis that is not there")
        is_stored = [kept and size != 0 for kept, size in zip(is_stored, sizes, strict=True)]
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    return any_size.reshape(x, sizes, is_stored)


@imports("Flatten")
def flatten(_: Context, x: Value, *, axis: int = 1) -> Value:
    require(-x.rank <= axis <= x.rank, f"axis {axis} is out of range for {x.rank} axes")
    return compose.reshape(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))


@imports("Squeeze")
def squeeze(
    context: Context, x: Value, which: Value | None = None, *, axes: Sequence[int] | None = None
) -> Value:
    """To ONNX Runtime, an empty list of axes is the same as none."""
    return compose.squeeze_ones(x, axes or () if which is None else context.integers(which))


@imports("Unsqueeze")
def unsqueeze(
    context: Context, x: Value, which: Value | None = None, *, axes: Sequence[int] | None = None
) -> Value:
    require(which is not None or axes is not None, "it needs axes")
    return compose.unsqueeze(x, axes or () if which is None else context.integers(which))


@imports("Transpose")
def transpose(_: Context, x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return compose.transpose(x, perm)


@imports("Concat")
def concat(_: Context, *inputs: Value, axis: int) -> Value:
    return compose.concat(inputs, axis)


@imports("Split")
def split(
    context: Context,
    x: Value,
    sizes: Value | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    split: Sequence[int] = (),
) -> list[Value]:
    count, given = context.output_count, split if sizes is None else context.integers(sizes)
    if num_outputs is not None:
        require(not given, "it takes sizes or num_outputs, not both")
        require(0 < num_outputs == count, f"it has {count} outputs, not {num_outputs}")
        extent = x.shape[compose.axis_of(axis, x.rank)]
        given = [ceil_div(extent, count)] * (count - 1)
        require(sum(given) <= extent, f"{extent} does not divide into {count} pieces")
        given.append(extent - sum(given))
    if not given:
        return compose.split_evenly(x, count, axis)
    require(len(given) == count, f"it has {count} outputs, but {len(given)} sizes")
    return compose.split(x, given, axis)


@imports("Slice")
def slice_of(
    context: Context,
    x: Value,
    firsts: Value | None = None,
    lasts: Value | None = None,
    which: Value | None = None,
    strides: Value | None = None,
    *,
    starts: Sequence[int] | None = None,
    ends: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
) -> Value:
    moving = _moving_axes(x, firsts, lasts, which, strides)
    if moving and firsts is not None and lasts is not None:
        return moving_slice(x, firsts, lasts, moving)
    pairs = ((firsts, starts), (lasts, ends), (which, axes), (strides, None))
    starts, ends, axes, steps = listed(
        context, *(old if new is None else new for new, old in pairs)
    )
    require(starts is not None and ends is not None, "it needs starts and ends")
    starts, ends = starts or [], ends or []
    axes = compose.axes_of(range(len(starts)) if axes is None else axes, x.rank)
    steps = [1] * len(starts) if steps is None else steps
    agree = len(starts) == len(ends) == len(axes) == len(steps)
    require(agree, "its starts, ends, axes and steps differ in length")
    cuts = {}
    stored = zip(any_size.stored(firsts, len(axes)), any_size.stored(lasts, len(axes)), strict=True)
    for axis, start, end, step, is_stored in zip(axes, starts, ends, steps, stored, strict=True):
        cut = any_size.crop(
            x, axis, slice(start, None if end in OPEN_ENDS else end, step), is_stored
        )
        # Unlike Python, ONNX moves a start before the first cell onto that cell, even going back.
        cuts[axis] = slice(max(cut.start, -x.shape[axis]), cut.stop, step)
    return compose.sliced(x, cuts)


def _moving_axes(
    x: Value, starts: Value | None, ends: Value | None, axes: Value | None, steps: Value | None
) -> Sequence[int]:
    """The axes of a Slice whose start may differ at each step of a loop. Any other has none."""
    if not x.graph.is_loop_body or starts is None or starts.constant:
        return ()
    if max(x.shape, default=0) >= min(OPEN_ENDS):
        return ()
    given = [numbers for numbers in (starts, ends, axes, steps) if numbers is not None]
    if any(numbers.shape != (starts.spec.size,) or kind(numbers.dtype) != "i" for numbers in given):
        return ()
    if steps is not None and not (steps.constant and (steps.constant.array() == 1).all()):
        return ()
    if axes is None:
        return compose.axes_of(range(starts.spec.size), x.rank)
    return compose.axes_of(axes.constant.array().tolist(), x.rank) if axes.constant else ()


@imports("Expand")
def expand(context: Context, x: Value, shape: Value) -> Value:
    return compose.expand(x, broadcast_shapes(x.shape, tuple(context.integers(shape))))


@imports("Tile")
def tile(context: Context, x: Value, repeats: Value) -> Value:
    return padding.tile(x, context.integers(repeats))


@imports("Pad")
def pad(
    context: Context,
    x: Value,
    amounts: Value | None = None,
    fill: Value | None = None,
    which: Value | None = None,
    *,
    mode: str = "constant",
    pads: Sequence[int] = (),
    value: float | None = None,
) -> Value:
    sides, axes = listed(context, pads if amounts is None else amounts, which)
    found = compose.axes_of(range(x.rank) if axes is None else axes, x.rank)
    sides = sides or []
    require(len(sides) == 2 * len(found), f"it needs {2 * len(found)} pads, not {len(sides)}")
    widths = [sides[found.index(a) :: len(found)] if a in found else (0, 0) for a in range(x.rank)]
    is_stored = any_size.stored(amounts, len(sides))
    stored_axes = [axis for n, axis in enumerate(found) if all(is_stored[n :: len(found)])]
    any_size.check_pad(x, widths, stored_axes)
    return padding.pad(x, widths, mode, value if fill is None or not fill.spec.size else fill)


@imports("CenterCropPad")
def center_crop_pad(
    context: Context, x: Value, shape: Value, *, axes: Sequence[int] | None = None
) -> Value:
    found = compose.axes_of(range(x.rank) if axes is None else axes, x.rank)
    sizes = context.integers(shape)
    require(len(sizes) == len(found), f"it needs {len(found)} sizes, not {len(sizes)}")
    widths = [(0, 0)] * x.rank
    for axis, size in zip(found, sizes, strict=True):
        change = size - x.shape[axis]
        before = change // 2 if change > 0 else -(-change // 2)
        widths[axis] = (before, change - before)
    return padding.pad(x, widths)
