"""Arrays that are too large to hold, and that have no address: they are copied piece by piece."""

from abc import ABC, abstractmethod

from tilert.dtypes import DType
from tilert.region import Array, Shape

PIECE_BYTES = 8 << 20
"""The memory that a copy may take, unless one stored chunk is larger."""


class Source(ABC):
    shape: Shape
    dtype: DType

    @abstractmethod
    def read_into(self, target: Array) -> None:
        """Fills a dense array of as many elements, and of a type that the values convert to."""


class Sink(ABC):
    @abstractmethod
    def write_from(self, source: Array) -> None:
        """Stores a dense array, which it may not keep."""
