"""The tensors of a TFLite file: their declarations, quantisation and stored contents."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from tilert.dtypes import BOOL, FLOAT32, TEXT, DType, extremes, kind
from tilert.formats import limits
from tilert.formats.tflite import schema
from tilert.formats.tflite.flatbuffer import Table
from tilert.formats.tflite.sparsity import sparse_positions
from tilert.graph.constant import Constant, held, weight
from tilert.ops.base import TensorSpec, require
from tilert.region import Array, Shape, Sizes, ceil_div
from tilert.storage.stash import borrowed


class Quantisation(NamedTuple):
    """A stored q stands for scale * (q - zero_point). Both are scalars, or vary along `axis`."""

    scale: Constant
    zero_point: Constant
    axis: int

    def agrees_with(self, other: "Quantisation | None") -> bool:
        """Whether both have one scale and one zero point, and the same."""
        return (
            other is not None
            and self.scale.spec.rank == 0
            and (self.scale.key, self.zero_point.key) == (other.scale.key, other.zero_point.key)
        )


@dataclass(frozen=True, eq=False)
class TensorRecord:
    name: str
    shape: Shape
    """Its sizes when the model was saved."""
    dtype: DType
    signature: Sizes | None = None
    """`shape` with None for a free size, or None if not even the rank is known."""
    quantisation: Quantisation | None = None
    constant: Constant | None = None
    is_variable: bool = False
    lacking: str = ""
    """What tilert does not support about it. If this is set, its type and contents are not read."""


def read_tensor(table: Table, name: str, buffers: Sequence[Array]) -> TensorRecord:
    shape, code, buffer = table.integers(0), table.scalar(1, "b"), table.scalar(2, "I")
    limits.check(len(shape), limits.RANK, "axes")
    require(min(shape, default=0) >= 0, f"{shape} is not a shape")
    limits.check(prod(filter(None, shape)), limits.ELEMENTS, "elements in a tensor")
    require(buffer == 0 or buffer < len(buffers), f"there is no buffer {buffer}")
    data = buffers[buffer] if buffer else np.empty(0, np.uint8)
    if lacking := _lacking(table, code, is_stored=data.size > 0):
        return TensorRecord(name, shape, FLOAT32, shape, lacking=lacking)
    dtype, bits = schema.PACKED_TYPES.get(code) or (schema.TYPES[code], 0)
    spec, parameters = TensorSpec(shape, dtype), table.table(4)
    return TensorRecord(
        name,
        shape,
        dtype,
        _signature(table, shape),
        _quantisation(parameters, spec) if parameters and kind(dtype) in "iu" else None,
        _constant(table, spec, bits or 8 * dtype.itemsize, data),
        is_variable=bool(table.scalar(5, "?")),
    )


def _lacking(table: Table, code: int, *, is_stored: bool) -> str:
    if table.scalar(10, "I"):
        return "weights in another file"
    if code in schema.PACKED_TYPES and not is_stored:
        return f"computed tensors of {schema.PACKED_TYPES[code][1]} bits"
    if code not in schema.TYPES and code not in schema.PACKED_TYPES:
        return f"type {schema.OTHER_TYPES.get(code, f'number {code}')}"
    if (parameters := table.table(4)) and parameters.scalar(4, "B"):
        return "blockwise or custom quantisation"
    return ""


def _signature(table: Table, shape: Shape) -> Sizes | None:
    if not shape:
        return () if table.scalar(8, "?") else None
    signature = table.integers(7) or shape
    require(len(signature) == len(shape), f"its signature {signature} does not suit {shape}")
    return tuple(None if free < 0 else size for free, size in zip(signature, shape, strict=True))


def _quantisation(table: Table, spec: TensorSpec) -> Quantisation | None:
    scale, zero_point, axis = table.vector(2, "f"), table.vector(3, "q"), table.scalar(6, "i")
    if scale.size == 0 or (scale.size == 1 and scale[0] == 0):  # how converters say "none"
        return None
    require(np.isfinite(scale).all() and scale.min() >= 0, "its scale must be a positive number")
    require(zero_point.size in (1, scale.size), "it needs a zero point for each scale")
    low, high = extremes(spec.dtype)
    require(low <= zero_point.min() <= zero_point.max() <= high, "its zero point is out of range")
    shape: Shape = ()
    if scale.size == 1 or spec.rank == 1:  # older converters give a bias its filter's axis
        axis = 0
    if scale.size > 1:
        fits = 0 <= axis < spec.rank and spec.shape[axis] == scale.size
        require(fits, f"{scale.size} scales do not suit axis {axis} of {spec.shape}")
        shape = scale.shape
    zero_point = np.broadcast_to(zero_point, scale.shape).astype(spec.dtype)
    scale = scale.astype(FLOAT32)
    return Quantisation(held(scale.reshape(shape)), held(zero_point.reshape(shape)), axis)


def _constant(table: Table, spec: TensorSpec, bits: int, data: Array) -> Constant | None:
    sparsity = table.table(6)
    if not data.size and not sparsity:
        return None
    if spec.dtype == TEXT:
        table.file.spend(data.size)
        return held(_strings(data, spec.size).reshape(spec.shape))
    if not sparsity:
        cells = _numbers(data, spec.size, spec.dtype, bits)
        return weight(spec, lambda: cells().reshape(spec.shape))
    positions = sparse_positions(sparsity, spec.shape, 8 * data.size // bits)
    kept = _numbers(data, positions.size, spec.dtype, bits)

    def densify() -> Array:
        dense = np.zeros(spec.size, spec.dtype)
        dense[positions] = kept()
        return dense.reshape(spec.shape)

    return weight(spec, densify)


def _numbers(data: Array, count: int, dtype: DType, bits: int) -> Callable[[], Array]:
    """Checks the size now, and returns a function that decodes. A buffer may end in padding."""
    needed = ceil_div(count * bits, 8)
    require(data.size >= needed, f"its buffer has {data.size:,} bytes, not {needed:,}")
    stored = data[:needed]

    def decode() -> Array:
        data = borrowed(stored)
        if dtype == BOOL:
            return data.astype(BOOL)
        if bits >= 8:
            return np.require(data.view(dtype), requirements="A")
        at_the_top = data[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
        return (at_the_top.view(dtype) >> (8 - bits)).reshape(-1)[:count]

    return decode


def _strings(data: Array, count: int) -> Array:
    """From their number, the offset of each and of the end, and their bytes."""
    header = 4 * (count + 2)
    require(header <= data.size, f"its buffer is too small for {count:,} strings")
    stored, *edges = data[:header].view("<i4").tolist()
    ordered = edges == sorted(edges) and header <= edges[0] and edges[-1] <= data.size
    require(stored == count and ordered, "its table of strings is damaged")
    return np.array([data[start:stop].tobytes() for start, stop in pairwise(edges)], TEXT)
