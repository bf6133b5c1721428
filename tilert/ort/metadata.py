"""The records in which a session describes its model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

Dimensions: TypeAlias = list[int | str | None]
"""A shape. A free size is its name in the model, or None if it has none."""


class _LazyShape:
    """A field that is given a shape, or a function to call for it when it is read.

    Each read gives a new list, since programs write the sizes that they want into it.
    """

    def __get__(self, instance: object, owner: type | None = None) -> Dimensions:
        if instance is None:
            raise AttributeError("shape")  # This tells `dataclass` that there is no default.
        shape = vars(instance)["shape"]
        return list(shape() if callable(shape) else shape)

    def __set__(self, instance: object, shape: Dimensions | Callable[[], Dimensions]) -> None:
        vars(instance)["shape"] = shape


@dataclass(frozen=True)
class NodeArg:
    """An input or an output."""

    name: str
    type: str
    shape: _LazyShape = _LazyShape()

    def __hash__(self) -> int:
        return hash((self.name, self.type))

    def __reduce__(self) -> tuple[Any, ...]:
        return NodeArg, (self.name, self.type, self.shape)


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]
