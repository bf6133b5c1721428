"""Reading and writing by index, with every cell's full address written out."""

import operator
from typing import Any

import numpy as np

from tilert.dtypes import kind, working_type
from tilert.errors import InputError
from tilert.ops.indexing import Gather, Range, Scatter
from tilert.reference.define import define
from tilert.region import Array, Shape


@define.register
def _range(op: Range, start: Array, step: Array) -> Any:
    return start + np.arange(op.size).astype(step.dtype) * step


def _addresses(x: Array, shape: Shape, axes: Shape, indices: tuple[Array, ...]) -> list[Array]:
    """For each axis of `x`, the index that goes with each cell of `shape`."""
    addresses = list(np.indices(shape, sparse=True))
    for axis, index in zip(axes, indices, strict=True):
        size = x.shape[axis]
        if wrong := index[(index < -size) | (index >= size)].tolist():
            raise InputError(f"index {wrong[0]} is out of range for an axis of size {size}")
        addresses[axis] = index.astype(np.int64)
    return [
        np.broadcast_to(index % size, shape) for index, size in zip(addresses, x.shape, strict=True)
    ]


@define.register
def _gather(op: Gather, x: Array, *indices: Array) -> Array:
    others = [1 if axis in op.axes else size for axis, size in enumerate(x.shape)]
    shape = np.broadcast_shapes(others, *(index.shape for index in indices))
    return x[tuple(_addresses(x, shape, op.axes, indices))]


@define.register
def _scatter(op: Scatter, x: Array, updates: Array, *indices: Array) -> Array:
    addresses = (a.flat for a in _addresses(x, updates.shape, op.axes, indices))
    arrivals: dict[Shape, list[Any]] = {}
    for cell, update in zip(zip(*addresses, strict=True), updates.flat, strict=True):
        arrivals.setdefault(cell, [x[cell]]).append(update)
    divide = operator.truediv if kind(x.dtype) == "f" else operator.floordiv
    dtype = x.dtype if kind(x.dtype) == "f" else working_type(x.dtype)  # int4 has no `maximum`.
    result = x.copy()
    for cell, values in arrivals.items():
        if op.combiner == "replace":
            result[cell] = values[-1]
        elif op.combiner == "mean":
            result[cell] = divide(sum(value.item() for value in values), len(values))
        else:
            result[cell] = getattr(np, op.combiner).reduce(np.array(values, dtype), dtype=dtype)
    return result
