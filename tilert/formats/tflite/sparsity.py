"""TFLite's sparse tensors: a tree with a level for each axis, each either dense or compressed.

An axis that is cut into blocks has two levels, one over the blocks and one within a block.
"""

from math import prod

import numpy as np

from tilert.formats.tflite.flatbuffer import Table
from tilert.ops.base import require
from tilert.region import Array, Shape, dense_strides

MAX_SPARSITY = 4096
"""Cells for each stored value. Pruned networks have 20 at most."""

_INDEX_CODES = {1: "i", 2: "H", 3: "B"}
_DAMAGED = "its description of sparsity is damaged"


def sparse_positions(table: Table, shape: Shape, stored: int) -> Array:
    """Where each of at most `stored` values lies in the dense tensor, in row-major order."""
    require(prod(shape) <= MAX_SPARSITY * (stored + MAX_SPARSITY), _DAMAGED)
    order, blocked, levels = table.integers(0), table.integers(1), table.tables(2)
    require(sorted(order) == list(range(len(shape) + len(blocked))), _DAMAGED)
    require(len(levels) == len(order), _DAMAGED)
    extents, strides = list(shape), list(dense_strides(shape))
    for inner, axis in enumerate(blocked, len(shape)):
        block = levels[order.index(inner)].scalar(1, "i")
        require(0 <= axis < len(shape) and block > 0 and extents[axis] % block == 0, _DAMAGED)
        extents.append(block)
        strides.append(strides[axis])
        extents[axis] //= block
        strides[axis] *= block

    positions = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level.scalar(0, "b"):
            edges, cells = _indices(level, 2), _indices(level, 4)
            counts = np.diff(edges)
            require(edges.size == positions.size + 1 and (counts >= 0).all(), _DAMAGED)
            require(edges[0] == 0 and edges[-1] == cells.size, _DAMAGED)
            require(((cells >= 0) & (cells < extents[axis])).all(), _DAMAGED)
            positions = np.repeat(positions, counts) + cells * strides[axis]
        else:
            require(level.scalar(1, "i") == extents[axis], _DAMAGED)
            table.file.spend(max(1, positions.size) * extents[axis] // 4)
            positions = np.add.outer(positions, np.arange(extents[axis]) * strides[axis]).ravel()
    return positions


def _indices(level: Table, slot: int) -> Array:
    """From a union of vectors, whose kind is in `slot` and whose table is in the next."""
    code, holder = _INDEX_CODES.get(level.scalar(slot, "B")), level.table(slot + 1)
    return holder.vector(0, code).astype(np.int64) if holder and code else np.empty(0, np.int64)
