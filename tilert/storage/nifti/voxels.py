"""The voxels of a NIfTI file, which are stored in one run with the first axis varying fastest."""

from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import ClassVar

import numpy as np

from tilert.dtypes import FLOAT64, DType
from tilert.region import Array, Shape
from tilert.storage.boxes import Box
from tilert.storage.guard import guarding
from tilert.storage.mapping import map_array

_CHUNK_SIDES = {1: (65536,), 2: (256, 256), 3: (64, 32, 32)}
"""By the number of axes that are longer than 1. Any box can be read or written, so chunks only set
a grain: small enough to leave tiles their shape, and longest where the file is contiguous."""


def chunks_for(shape: Shape) -> Shape:
    sides = iter(_CHUNK_SIDES.get(sum(size > 1 for size in shape), _CHUNK_SIDES[3]))
    return tuple(min(size, next(sides, 1)) if size > 1 else 1 for size in shape)


@dataclass(frozen=True)
class Voxels:
    """A portable chunked array over an uncompressed file, which is mapped anew for each box."""

    path: Path
    offset: int
    """The bytes before the first voxel."""
    shape: Shape
    stored_type: DType
    scaling: tuple[float, float] | None = None
    """The slope and the intercept that turn stored values into real ones."""

    is_portable: ClassVar[bool] = True

    @property
    def dtype(self) -> DType:
        return FLOAT64 if self.scaling else self.stored_type.newbyteorder("=")

    @property
    def chunks(self) -> Shape:
        return chunks_for(self.shape)

    @property
    def end(self) -> int:
        """The bytes up to the end of the last voxel."""
        return self.offset + prod(self.shape) * self.stored_type.itemsize

    def real(self, stored: Array) -> Array:
        """A copy of stored values as real ones."""
        values = np.array(stored, self.dtype)
        if self.scaling:
            values *= self.scaling[0]
            values += self.scaling[1]
        return values

    def __getitem__(self, box: Box) -> Array:
        mapped = map_array(self.path, self.stored_type, self.offset, self.shape, "F")
        with guarding([mapped]):
            return self.real(mapped[box])

    def __setitem__(self, box: Box, cells: Array) -> None:
        mapped = map_array(self.path, self.stored_type, self.offset, self.shape, "F", writable=True)
        mapped[box] = cells
