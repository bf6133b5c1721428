"""Operators that rearrange, join and divide tensors."""

from collections.abc import Sequence

from tilert.dtypes import INT32
from tilert.errors import ModelError
from tilert.formats.tflite.operators.elementwise import activate
from tilert.formats.tflite.registry import OpContext, Sees, imports
from tilert.graph.core import Value, convert
from tilert.lowering import compose, padding
from tilert.model import any_size
from tilert.ops.base import broadcast_shapes, require
from tilert.sizes import holds_sizes


@imports("RESHAPE", sees=Sees.CELLS)
def reshape(
    context: OpContext, x: Value, shape: Value | None = None, *, new_shape: Sequence[int] = ()
) -> Value:
    if shape is not None and shape.rank == 1:
        (sizes,) = context.integers(shape)
    else:
        sizes = [] if list(new_shape) == [0] else list(new_shape)  # how old files wrote a scalar
        shape = None
    return any_size.reshape(x, sizes, any_size.stored(shape, len(sizes)))


@imports("SQUEEZE", sees=Sees.CELLS)
def squeeze(_: OpContext, x: Value, *, squeeze_dims: Sequence[int] = ()) -> Value:
    return compose.squeeze_ones(x, squeeze_dims)


@imports("TRANSPOSE", sees=Sees.CELLS)
def transpose(context: OpContext, x: Value, order: Value) -> Value:
    require(order.spec.size == x.rank, f"its order must name {x.rank} axes")
    return compose.transpose(x, *context.integers(order))


@imports("CONCATENATION", sees=Sees.RESCALED_CELLS)
def concatenation(
    _: OpContext, *values: Value, axis: int = 0, activation: str | None = None
) -> Value:
    return activate(compose.concat(values, axis), activation)


@imports("EXPAND_DIMS", sees=Sees.RESCALED_CELLS)
def expand_dims(context: OpContext, x: Value, axis: Value) -> Value:
    return compose.unsqueeze(x, [context.integer(axis)])


@imports("PACK", sees=Sees.RESCALED_CELLS)
def pack(_: OpContext, *values: Value, values_count: int = 0, axis: int = 0) -> Value:
    require(values_count == len(values), f"it has {len(values)} inputs, not {values_count}")
    return compose.stack(values, axis)


@imports("UNPACK", sees=Sees.RESCALED_CELLS)
def unpack(context: OpContext, x: Value, *, num: int = 0, axis: int = 0) -> list[Value]:
    pieces = compose.split_evenly(x, _piece_count(context, num), axis)
    return [compose.squeeze(piece, [axis]) for piece in pieces]


@imports("SPLIT", sees=Sees.CELLS)
def split(context: OpContext, axis: Value, x: Value, *, num_splits: int = 0) -> list[Value]:
    return compose.split_evenly(x, _piece_count(context, num_splits), context.integer(axis))


@imports("SPLIT_V", sees=Sees.CELLS)
def split_v(
    context: OpContext, x: Value, sizes: Value, axis: Value, *, num_splits: int = 0
) -> list[Value]:
    require(sizes.shape == (_piece_count(context, num_splits),), f"it needs {num_splits} sizes")
    return compose.split(x, context.integers(sizes)[0], context.integer(axis))


def _piece_count(context: OpContext, stated: int) -> int:
    count = len(context.operator.outputs)
    require(stated == count, f"it has {count} outputs for {stated} pieces")
    return count


@imports("PAD", "PADV2", sees=Sees.CELLS)
def pad(context: OpContext, x: Value, widths: Value, fill: Value | None = None) -> Value:
    fill = zero_of(context, x) if fill is None else fill
    return padding.pad(x, _pad_widths(context, x, widths), fill=fill)


@imports("MIRROR_PAD", sees=Sees.RESCALED_CELLS)
def mirror_pad(context: OpContext, x: Value, widths: Value, *, mode: str = "reflect") -> Value:
    return padding.pad(x, _pad_widths(context, x, widths), mode)


def _pad_widths(context: OpContext, x: Value, widths: Value) -> list[tuple[int, int]]:
    pairs, is_stored = read_widths(context, widths, x.rank), any_size.stored(widths, 2 * x.rank)
    stored_axes = [axis for axis in range(x.rank) if all(is_stored[2 * axis : 2 * axis + 2])]
    any_size.check_pad(x, pairs, stored_axes)
    return pairs


def zero_of(context: OpContext, x: Value) -> Value | None:
    """What pads `x` if it holds quantised integers: the zero point of the operator's output."""
    quantisation = context.operator.outputs[0].quantisation if context.operator.outputs else None
    if quantisation and x.dtype == context.output_type:
        return context.graph.constant(quantisation.zero_point)
    return None


def read_widths(context: OpContext, widths: Value, rank: int) -> list[tuple[int, int]]:
    require(widths.shape == (rank, 2), f"it needs a width before and after each of {rank} axes")
    (cells,) = context.integers(widths)
    require(min(cells, default=0) >= 0, f"its widths {cells} may not be negative")
    return list(zip(cells[::2], cells[1::2], strict=True))


@imports("TILE", sees=Sees.CELLS)
def tile(context: OpContext, x: Value, repeats: Value) -> Value:
    return padding.tile(x, *context.integers(repeats))


@imports("BROADCAST_TO", sees=Sees.CELLS)
def broadcast_to(context: OpContext, x: Value, shape: Value) -> Value:
    return compose.expand(x, *context.integers(shape))


@imports("FILL", sees=Sees.RESCALED_CELLS)
def fill(context: OpContext, shape: Value, x: Value) -> Value:
    return broadcast_to(context, compose.reshape(x, ()), shape)


@imports("ZEROS_LIKE")
def zeros_like(_: OpContext, x: Value) -> Value:
    return compose.zeros(x, x.shape)


@imports("SHAPE", sees=Sees.STORED)
def shape_of(context: OpContext, x: Value) -> Value:
    return any_size.shape_of(x, range(x.rank), _sizes(context, x.shape))


@imports("RANK", sees=Sees.STORED)
def rank_of(context: OpContext, x: Value) -> Value:
    return context.graph.constant(x.rank, INT32)


@imports("BROADCAST_ARGS")
def broadcast_args(context: OpContext, first: Value, second: Value) -> Value:
    return _sizes(context, broadcast_shapes(*map(tuple, context.integers(first, second))))


def _sizes(context: OpContext, shape: Sequence[int]) -> Value:
    if holds_sizes(sizes := tuple(shape)) and all(size < 2**31 for size in sizes):
        return compose.cast(context.graph.size_constant(sizes), context.output_type)
    return context.graph.constant(convert(list(shape), context.output_type, ModelError))
