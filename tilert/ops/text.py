"""Operators on strings, and the operators on heaps of bytes that a Session lowers them to.

A heap is one row of bytes that holds many strings, each known by its start and its length.
"""

from dataclasses import dataclass
from math import prod

import numpy as np

from tilert.dtypes import BOOL, INT64, UINT8
from tilert.kernels.numpy import text
from tilert.kernels.strings import String, joined, text_array
from tilert.ops.base import Op, TensorSpec, broadcast_shapes, collapsed, common_type, require
from tilert.ops.footprint import Footprint
from tilert.region import Shape, Tile

FLOPS_PER_BYTE = 18
"""Working out a byte's place takes about as long as this many arithmetic operations."""
TYPICAL_LENGTH = 8
"""The bytes that a string is assumed to have, since a plan is made without seeing any."""


@dataclass(frozen=True)
class ReduceJoin(Op):
    """Joins the strings along `axes`, which keep a size of 1. The first axis varies fastest."""

    axes: Shape
    separator: String = ""

    def infer(self, x: TensorSpec) -> TensorSpec:
        require(sorted(self.order(x.rank)) == list(range(x.rank)), f"it has no axes {self.axes}")
        return TensorSpec(collapsed(x.shape, self.axes), common_type("t", x))

    def footprint(self, out: TensorSpec, x: TensorSpec) -> tuple[Footprint]:
        return (Footprint.aligned(x.rank, dict.fromkeys(self.axes)),)

    def compute(self, out: Tile, x: Tile) -> None:
        rows = x.data.transpose(self.order(x.data.ndim)).reshape(out.data.size, -1).tolist()
        out.data[...] = text_array((joined(self.separator, row) for row in rows), out.data.shape)

    def order(self, rank: int) -> Shape:
        """The transpose after which the strings of each result follow one another."""
        return (*(axis for axis in range(rank) if axis not in self.axes), *reversed(self.axes))

    def count(self, shape: Shape) -> int:
        """How many strings are joined into each result."""
        return prod(shape[axis] for axis in self.axes)


@dataclass(frozen=True)
class LineUp(Op):
    """Makes a heap of `size` bytes: strings end to end, each followed by `separator`, then zeros.

    Its inputs are the old heap, each string's start in that, and where its separator ends in the
    new one. A tile is any run of bytes, and looks up the strings that reach into it.
    """

    size: int
    separator: bytes = b""

    def infer(self, heap: TensorSpec, starts: TensorSpec, ends: TensorSpec) -> TensorSpec:
        _check_stretches(heap, starts, ends)
        require(starts.rank == 1 and starts == ends, "it needs a row of starts and one of ends")
        return TensorSpec((self.size,), UINT8)

    def footprint(self, out: TensorSpec, *inputs: TensorSpec) -> tuple[Footprint, ...]:
        return (Footprint.whole(1),) * 3

    def flops(self, out: TensorSpec, *inputs: TensorSpec) -> float:
        return FLOPS_PER_BYTE

    def temporaries(self, out: TensorSpec, *inputs: TensorSpec) -> int:
        return text.BATCH_BYTES

    def compute(self, out: Tile, heap: Tile, starts: Tile, ends: Tile) -> None:
        text.line_up(out.data, out.origin[0], heap.data, starts.data, ends.data, self.separator)


@dataclass(frozen=True)
class SameBytes(Op):
    """Whether two strings in a heap have the same bytes.

    Its inputs are the heap, the starts of both strings, and their one length. The last three
    broadcast.
    """

    def infer(self, heap: TensorSpec, *stretches: TensorSpec) -> TensorSpec:
        require(len(stretches) == 3, "it needs two starts and a length")
        _check_stretches(heap, *stretches)
        return TensorSpec(broadcast_shapes(*(x.shape for x in stretches)), BOOL)

    def footprint(
        self, out: TensorSpec, heap: TensorSpec, *stretches: TensorSpec
    ) -> tuple[Footprint, ...]:
        return Footprint.whole(1), *(Footprint.broadcast(x.shape, out.shape) for x in stretches)

    def flops(self, out: TensorSpec, *inputs: TensorSpec) -> float:
        return 2 * FLOPS_PER_BYTE * TYPICAL_LENGTH

    def temporaries(self, out: TensorSpec, *inputs: TensorSpec) -> int:
        return text.BATCH_BYTES + 5 * out.size * INT64.itemsize

    def compute(self, out: Tile, heap: Tile, *stretches: Tile) -> None:
        flat = (np.broadcast_to(x.data, out.data.shape).reshape(-1) for x in stretches)
        out.data[...] = text.same_bytes(heap.data, *flat).reshape(out.data.shape)


def _check_stretches(heap: TensorSpec, *places: TensorSpec) -> None:
    require(heap.rank == 1 and heap.dtype == UINT8, "its heap must be a row of bytes")
    require(all(x.dtype == INT64 for x in places), "places in a heap must be int64")
