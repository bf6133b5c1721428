"""The table of ONNX operators.

An importer is one function. It takes a Context, then the node's inputs (None where one is left
out), then its attributes as keyword-only arguments, and returns a Value or a sequence of them.
Its signature is the list of attributes that it reads: a node with any other is refused at load.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from tilert.graph.core import Graph, Value
from tilert.graph.model import Options

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Context:
    """What an importer knows besides inputs and attributes."""

    graph: Graph
    opset: int
    output_count: int
    options: Options
    stored_batch: int | None = None
    """Under `any_size`, the batch size that the file declares for its first input."""
    batch: int | None = None
    """The size of the first input's first axis in this trace."""

    def integers(self, value: Value) -> list[int]:
        """The contents of a tensor of sizes or axes. Ends a segment unless it is a constant."""
        return [int(item) for item in self.graph.read(value)[0].reshape(-1).tolist()]


class Importer(NamedTuple):
    function: Callable[..., Any]
    signature: inspect.Signature
    attributes: frozenset[str]


IMPORTERS: dict[str, Importer] = {}
"""By "OpType", or "domain::OpType" outside the default domain."""


def imports(*op_types: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        signature = inspect.signature(function)
        keywords = (p.name for p in signature.parameters.values() if p.kind is p.KEYWORD_ONLY)
        importer = Importer(function, signature, frozenset(keywords))
        IMPORTERS.update(dict.fromkeys(op_types, importer))
        return function

    return register
