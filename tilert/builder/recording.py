"""A model made of recorded calls, which is what the builder produces."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from tilert.graph.constant import Constant
from tilert.graph.core import Graph, Node, Value
from tilert.model.any_size.model import SizedModel
from tilert.model.base import Options, Port


class RecordedCall(NamedTuple):
    """A node, and how to lower it. Its arguments are constants, or tensors by name."""

    name: str
    op: str
    lower: Callable[..., Value | Sequence[Value]]
    arguments: tuple[str | Constant, ...]

    def replay(self, graph: Graph, tensors: dict[str, Value]) -> Node:
        """Adds the node to `graph`, and its outputs to `tensors`."""
        inputs = [tensors[x] if isinstance(x, str) else graph.constant(x) for x in self.arguments]
        with graph.node(self.name, self.op, inputs) as node:
            result = self.lower(*inputs)
            node.outputs = (result,) if isinstance(result, Value) else tuple(result)
        for name, value in zip(self.output_names(result), node.outputs, strict=True):
            tensors[name] = value
            value.name = value.name or name
        return node

    def output_names(self, result: object) -> list[str]:
        if isinstance(result, Sequence):
            return [f"{self.name}:{position}" for position in range(len(result))]
        return [self.name]


class Recording(SizedModel):
    def __init__(
        self,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        calls: Sequence[RecordedCall],
        tensors: dict[str, str],
        options: Options,
    ) -> None:
        """`tensors` maps each name that a run may ask for to the tensor that it means."""
        super().__init__(inputs, outputs, options)
        self._declared = tuple(inputs), tuple(outputs)
        self._calls = tuple(calls)
        self._tensors = tensors

    def lower(self, graph: Graph, inputs: Sequence[Value], names: Sequence[str]) -> list[Value]:
        tensors = {port.name: value for port, value in zip(self.inputs, inputs, strict=True)}
        for call in self._calls:
            call.replay(graph, tensors)
        return [tensors[self._tensors[name]] for name in names]

    def tensor_names(self) -> Sequence[str]:
        return list(self._tensors)

    def with_options(self, options: Options) -> Self:
        return type(self)(*self._declared, self._calls, self._tensors, options)
