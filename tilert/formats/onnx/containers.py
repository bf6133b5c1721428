"""Sequences and optionals. They exist only while a graph is traced."""

from collections.abc import Iterator
from dataclasses import dataclass

from tilert.dtypes import DType
from tilert.graph.core import Value


@dataclass(frozen=True)
class TensorSequence:
    """A sequence."""

    items: tuple[Value, ...]
    dtype: DType

    def __iter__(self) -> Iterator[Value]:
        return iter(self.items)


class EmptyOptional:
    """An optional that is empty. One that is not is simply its contents."""
