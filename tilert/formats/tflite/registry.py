"""The table of TFLite operators.

An importer is one function. It takes an OpContext, then the operator's inputs (None where one is
left out), then its options as keyword-only arguments with the schema's defaults, and returns a
Value or a sequence of them. An operator with an option that the signature lacks is refused at load.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, Protocol

from tilert.dtypes import DType, kind
from tilert.formats.importer import Function, attributes_of
from tilert.formats.tflite.records import Operator
from tilert.graph.core import Graph, Value
from tilert.ops.base import require


class Sees(Enum):
    """How quantised tensors reach an importer."""

    REAL = "as the float32 values that they stand for; its results are quantised afterwards"
    OUTPUT_SCALE = "as REAL, but by the output's scale and zero point: LiteRT does not rescale"
    CELLS = "as STORED, since it only selects cells and LiteRT copies them whatever their scales"
    RESCALED_CELLS = "as CELLS if inputs and outputs are quantised alike, and otherwise as REAL"
    STORED = "as the integers that they hold"


class Subgraphs(Protocol):
    """The subgraphs that an operator may call, by index. This outlives the operator's trace."""

    def call(self, graph: Graph, index: int, inputs: Sequence[Value]) -> list[Value]:
        """Adds a subgraph to any graph, and returns its outputs."""

    def passed_on(self, index: int) -> set[int]:
        """The positions at which a subgraph's output is its input, unchanged."""


@dataclass(frozen=True)
class OpContext:
    """What an importer knows besides inputs and options."""

    graph: Graph
    operator: Operator
    subgraphs: Subgraphs

    def call(self, index: int, inputs: Sequence[Value]) -> list[Value]:
        """Traces a subgraph, and returns its outputs."""
        return self.subgraphs.call(self.graph, index, inputs)

    @property
    def output_type(self) -> DType:
        require(self.operator.outputs, "it has no output")
        return self.operator.outputs[0].dtype

    def integers(self, *values: Value) -> list[list[int]]:
        """The contents of tensors of sizes or axes. Ends a segment unless all are constants."""
        require(all(kind(x.dtype) in "iu" for x in values), "sizes and axes must be integers")
        return self.graph.read_cells(*values)

    def integer(self, value: Value) -> int:
        require(value.spec.size == 1, f"it needs one number, not a tensor of shape {value.shape}")
        return self.integers(value)[0][0]


class TfliteImporter(NamedTuple):
    function: Callable[..., Any]
    sees: Sees
    signature: inspect.Signature
    options: frozenset[str]

    def check_inputs(self, inputs: Sequence[Any]) -> None:
        """Raises ModelError unless the function takes these inputs, of which some may be None."""
        _, *parameters = (p for p in self.signature.parameters.values() if p.kind != p.KEYWORD_ONLY)
        if parameters and parameters[-1].kind == inspect.Parameter.VAR_POSITIONAL:
            parameters[-1:] = parameters[-1:] * (len(inputs) - len(parameters) + 1)
        require(len(inputs) <= len(parameters), f"it has {len(inputs)} inputs, which is too many")
        for index, parameter in enumerate(parameters):
            given = index < len(inputs) and inputs[index] is not None
            is_optional = isinstance(None, parameter.annotation)
            require(given or is_optional, f'it lacks its input "{parameter.name}"')


IMPORTERS: dict[tuple[str, bool], TfliteImporter] = {}
"""By the operator's name, and whether it is a custom one."""


def imports(
    *names: str, sees: Sees = Sees.REAL, custom: bool = False
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        options = frozenset(attributes_of(function))
        importer = TfliteImporter(function, sees, inspect.signature(function), options)
        IMPORTERS.update({(name, custom): importer for name in names})
        return function

    return register
