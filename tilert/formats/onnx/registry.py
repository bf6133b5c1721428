"""The table of ONNX operators.

An importer is one function. It takes a Context, then the node's inputs (None where one is left
out), then its attributes as keyword-only arguments, and returns a Value or a sequence of them.
Its signature is the list of attributes that it reads: a node with any other is refused at load.
Text arrives as str, a list as a tuple, a tensor as a Constant and a graph as a Subgraph.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from tilert.formats.onnx.body import Body, BodyNode
from tilert.graph.core import Graph, Value
from tilert.model.base import Options

Function = TypeVar("Function", bound=Callable[..., Any])


class Tracing(Protocol):
    """The trace that a node is part of."""

    graph: Graph
    options: Options

    def call(self, body: Body, inputs: Sequence[Any], *, shown: bool) -> list[Any]: ...


class Context:
    """What an importer knows besides inputs and attributes."""

    __slots__ = ("graph", "opset", "options", "output_count", "tracer")

    def __init__(self, tracer: Tracing, step: BodyNode) -> None:
        self.tracer = tracer
        self.graph = tracer.graph
        self.options = tracer.options
        self.opset = step.opset
        self.output_count = len(step.outputs)

    def integers(self, value: Value) -> list[int]:
        """The contents of a tensor of sizes or axes. Ends a segment unless it is a constant."""
        return [int(item) for item in self.graph.read(value)[0].reshape(-1).tolist()]


class OnnxImporter(NamedTuple):
    function: Callable[..., Any]
    signature: inspect.Signature
    attributes: frozenset[str]


IMPORTERS: dict[str, OnnxImporter] = {}
"""By "OpType", or "domain::OpType" outside the default domain."""


def imports(
    *op_types: str, extends: Callable[..., Any] | None = None
) -> Callable[[Function], Function]:
    """With `extends`, the importer's `**` parameter takes the attributes of that function."""

    def register(function: Function) -> Function:
        signature = inspect.signature(function)
        if extends:
            *own, _ = signature.parameters.values()
            signature = inspect.Signature([*own, *_keywords(inspect.signature(extends))])
        importer = OnnxImporter(
            function, signature, frozenset(p.name for p in _keywords(signature))
        )
        IMPORTERS.update(dict.fromkeys(op_types, importer))
        return function

    return register


def _keywords(signature: inspect.Signature) -> list[inspect.Parameter]:
    return [p for p in signature.parameters.values() if p.kind is p.KEYWORD_ONLY]
