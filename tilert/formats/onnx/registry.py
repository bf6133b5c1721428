"""The table of ONNX operators.

An importer is one function. It takes a Context, then the node's inputs (None where one is left
out), then its attributes as keyword-only arguments, and returns a Value or a sequence of them.
Its signature is the list of attributes that it reads: a node with any other is refused at load.
Text arrives as str, a list as a tuple, a tensor as a Constant and a graph as a GraphAttribute.
Importers that share attributes take them as `**`, and name their source with `importer.forwards`.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from tilert.formats.importer import Function, attributes_of
from tilert.formats.onnx.body import Body
from tilert.graph.core import Graph, Value
from tilert.model.base import Options
from tilert.sizes import as_size


class Tracing(Protocol):
    """The trace that a node is part of."""

    def call(self, body: Body, inputs: Sequence[Any], *, shown: bool) -> list[Any]: ...


class Context(NamedTuple):
    """What an importer knows besides inputs and attributes."""

    tracer: Tracing
    graph: Graph
    options: Options
    op_type: str
    opset: int
    output_count: int

    def integers(self, value: Value) -> list[int]:
        """The contents of a tensor of sizes or axes. Ends a segment unless it is a constant."""
        return list(map(as_size, self.graph.read_cells(value)[0]))

    def contents(self, *given: Value | Sequence[int] | None) -> list[Any]:
        """Reads tensors as flat lists, all at once. An attribute or None is returned as it is."""
        cells = iter(self.graph.read_cells(*(x for x in given if isinstance(x, Value))))
        return [next(cells) if isinstance(x, Value) else x for x in given]


class OnnxImporter(NamedTuple):
    function: Callable[..., Any]
    signature: inspect.Signature
    attributes: frozenset[str]
    only_at: Mapping[str, Any]
    """The attributes for features that it lacks, each with the default that leaves its feature off.
    A node may spell that value out, and is refused with any other."""


IMPORTERS: dict[str, OnnxImporter] = {}
"""By "OpType", or "domain::OpType" outside the default domain."""


def imports(
    *op_types: str, only_at: Mapping[str, Any] | None = None
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        attributes = frozenset(attributes_of(function))
        importer = OnnxImporter(function, inspect.signature(function), attributes, only_at or {})
        IMPORTERS.update(dict.fromkeys(op_types, importer))
        return function

    return register
