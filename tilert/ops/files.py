"""The operators that read and write chunked arrays, at the two ends of a chain.

Each takes a handle (`storage/handles.py`) as its last input. Workers so decode and encode side by
side, and the tensor never exists whole.
"""

from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar

import numpy as np

from tilert.dtypes import DType
from tilert.ops.base import Op, TensorSpec
from tilert.ops.footprint import Footprint, Reach
from tilert.region import Shape, Tile
from tilert.storage.handles import BATCH_BYTES, HANDLE_BYTES, array_of
from tilert.storage.piecewise import PIECE_COPIES

HANDLE = TensorSpec((HANDLE_BYTES,), np.dtype(np.uint8))
NOTHING: DType = np.dtype([])
"""The type of a tensor that has a shape to be cut along, but takes no memory."""
FLOPS_PER_BYTE = 4
"""Decoding or encoding a byte takes about as long as so many of NumPy's operations."""


@dataclass(frozen=True)
class _ChunkOp(Op):
    foldable: ClassVar[bool] = False

    chunks: Shape
    cell_bytes: int
    """The size of a cell in the array."""

    def flops(self, out: TensorSpec, *_: TensorSpec) -> float:
        return 0

    def effort(self, out: TensorSpec, *_: TensorSpec) -> float:
        return FLOPS_PER_BYTE * self.cell_bytes

    def temporaries(self, *_: TensorSpec) -> int:
        return PIECE_COPIES * max(prod(self.chunks) * self.cell_bytes, BATCH_BYTES)


@dataclass(frozen=True)
class Read(_ChunkOp):
    """Gives an array's cells. Its grain is a chunk, so strips that overlap both decode it."""

    spec: TensorSpec

    def infer(self, handle: TensorSpec) -> TensorSpec:
        return self.spec

    def footprint(self, out: TensorSpec, handle: TensorSpec) -> tuple[Footprint]:
        return (Footprint.whole(1),)

    def grain(self, out: TensorSpec, handle: TensorSpec) -> Shape:
        return self.chunks

    def compute(self, out: Tile, handle: Tile) -> None:
        array_of(handle.data).read(out)


@dataclass(frozen=True)
class Write(_ChunkOp):
    """Stores its input in an array, from the cell `origin` on, which is the corner of a chunk.

    A box of the output stands for writing the chunks whose last cell it holds, so it reads back to
    the start of its first chunk. A strip can then advance by a few rows at a time, while a rolling
    buffer gathers a chunk's rows. With chunks of 4 rows and steps of 3:

        step          0-2     3-5     6-8
        reads rows    0-2     0-5     4-8
        writes rows   none    0-3     4-7
    """

    origin: Shape
    whole: Shape
    """The shape of the tensor that the array holds."""

    def infer(self, x: TensorSpec, handle: TensorSpec) -> TensorSpec:
        return x._replace(dtype=NOTHING)

    def footprint(self, out: TensorSpec, *_: TensorSpec) -> tuple[Footprint, ...]:
        reaches: dict[int, Reach | None] = dict(enumerate(map(_from_chunk_start, self.chunks)))
        return Footprint.aligned(out.rank, reaches), Footprint.whole(1)

    def alignment(self, out: TensorSpec, *_: TensorSpec) -> Shape:
        return self.chunks

    def compute(self, out: Tile, x: Tile, handle: Tile) -> None:
        axes = zip(x.origin, x.data.shape, self.chunks, x.whole, strict=True)
        box: Any = [slice(n if at + n == end else n // c * c) for at, n, c, end in axes]
        if (cells := x.data[*box, ...]).size:
            origin = tuple(map(sum, zip(x.origin, self.origin, strict=True)))
            array_of(handle.data).write(Tile(cells, origin, self.whole))


def _from_chunk_start(chunk: int) -> Reach:
    return lambda start, stop: (start // chunk * chunk, stop)
