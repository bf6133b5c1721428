"""Sequences and optionals. Their structure is settled by the trace; only tensors reach a plan."""

from collections.abc import Iterable
from typing import Any

from tilert.dtypes import FLOAT32, INT64, DType, type_name
from tilert.formats import limits
from tilert.formats.onnx.containers import EmptyOptional, TensorSequence
from tilert.formats.onnx.operators.control import unstack
from tilert.formats.onnx.registry import Context, imports
from tilert.formats.onnx.tensors import dtype_of
from tilert.formats.onnx.tracer import GraphAttribute
from tilert.graph.core import Value
from tilert.lowering import compose
from tilert.ops.base import require


def _sequence(values: Iterable[Value], dtype: DType) -> TensorSequence:
    items = tuple(values)
    limits.check(len(items), limits.ITERATIONS, "tensors in a sequence")
    require(all(x.dtype == dtype for x in items), f"its tensors must all be {type_name(dtype)}")
    return TensorSequence(items, dtype)


def _items(sequence: Any) -> list[Value]:
    require(isinstance(sequence, TensorSequence), "its first input must be a sequence")
    return list(sequence.items)


def _position(context: Context, position: Value, length: int, *, last: int) -> int:
    require(position.spec.size == 1, "its position must be a single number")
    (index,) = context.integers(position)
    require(-length <= index <= last, f"a sequence of {length} has no position {index}")
    return index


@imports("SequenceEmpty")
def empty(_: Context, *, dtype: int = 1) -> TensorSequence:
    return TensorSequence((), dtype_of(dtype))


@imports("SequenceConstruct")
def construct(_: Context, *inputs: Value) -> TensorSequence:
    return _sequence(inputs, inputs[0].dtype)


@imports("SequenceLength")
def length(context: Context, sequence: TensorSequence) -> Value:
    return context.graph.constant(len(_items(sequence)), INT64)


@imports("SequenceAt")
def item_at(context: Context, sequence: TensorSequence, position: Value) -> Value:
    items = _items(sequence)
    return items[_position(context, position, len(items), last=len(items) - 1)]


@imports("SequenceInsert")
def insert(
    context: Context, sequence: TensorSequence, x: Value, position: Value | None = None
) -> TensorSequence:
    items = _items(sequence)
    end = len(items)
    items.insert(end if position is None else _position(context, position, end, last=end), x)
    return _sequence(items, sequence.dtype)


@imports("SequenceErase")
def erase(
    context: Context, sequence: TensorSequence, position: Value | None = None
) -> TensorSequence:
    items = _items(sequence)
    if position is None:
        position = context.graph.constant(-1, INT64)
    del items[_position(context, position, len(items), last=len(items) - 1)]
    return _sequence(items, sequence.dtype)


@imports("SplitToSequence")
def split(
    context: Context, x: Value, sizes: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> TensorSequence:
    if sizes is None and not keepdims:
        return _sequence(unstack(x, axis), x.dtype)
    extent = x.shape[compose.axis_of(axis, x.rank)]
    lengths = [1] if sizes is None else context.integers(sizes)
    if sizes is None or sizes.rank == 0:
        require(lengths[0] > 0, f"its pieces cannot have the size {lengths[0]}")
        starts = range(0, extent, lengths[0])
        limits.check(len(starts), limits.ITERATIONS, "tensors in a sequence")
        lengths = [min(starts.step, extent - start) for start in starts]
    require(min(lengths, default=0) >= 0, f"the sizes {lengths} may not be negative")
    return _sequence(compose.split(x, lengths, axis) if lengths or extent else (), x.dtype)


@imports("ConcatFromSequence")
def concat(_: Context, sequence: TensorSequence, *, axis: int, new_axis: int = 0) -> Value:
    return (compose.stack if new_axis else compose.concat)(_items(sequence), axis)


@imports("SequenceMap")
def apply_to_each(
    _: Context, first: TensorSequence, *others: Any, body: GraphAttribute
) -> list[TensorSequence]:
    count = len(_items(first))
    columns = [x.items if isinstance(x, TensorSequence) else [x] * count for x in (first, *others)]
    require({*map(len, columns)} == {count}, "its sequences differ in length")
    rows = [body(*inputs) for inputs in zip(*columns, strict=True)]
    if rows:
        return [_sequence(items, items[0].dtype) for items in zip(*rows, strict=True)]
    ports = map(body.body.declared.get, body.body.outputs)
    return [TensorSequence((), port.dtype if port else FLOAT32) for port in ports]


@imports("Optional")
def optional(_: Context, contents: Any = None, *, type: Any = None) -> Any:
    require(contents is not None or type is not None, "it needs an input or a type")
    return EmptyOptional() if contents is None else contents


@imports("OptionalHasElement")
def has_element(context: Context, optional: Any = None) -> Value:
    return context.graph.constant(optional is not None and not isinstance(optional, EmptyOptional))


@imports("OptionalGetElement")
def get_element(_: Context, optional: Any) -> Any:
    require(not isinstance(optional, EmptyOptional), "the optional is empty")
    return optional
