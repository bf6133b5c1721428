"""A built graph as a Model: the calls that the builder recorded, which each trace replays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from tilert.builder.layers import LOWERINGS
from tilert.graph.constant import Constant, held
from tilert.graph.core import Graph, Node, Value
from tilert.model.any_size.model import SizedModel
from tilert.model.base import Options, Port
from tilert.pickling import reduced


class RecordedCall(NamedTuple):
    """A node, and how to lower it. Its arguments are constants, or tensors by name."""

    name: str
    op: str
    lower: Callable[..., Value | Sequence[Value]]
    arguments: tuple[str | Constant, ...]
    settings: Mapping[str, Any] = {}
    """The keywords that `lower` is called with."""

    def replay(self, graph: Graph, tensors: dict[str, Value]) -> Node:
        """Adds the node to `graph`, and its outputs to `tensors`.

        One output takes the node's name. A list of outputs is named "name:0", "name:1" and so on.
        """
        inputs = [tensors[x] if isinstance(x, str) else graph.constant(x) for x in self.arguments]
        with graph.node(self.name, self.op, inputs) as node:
            result = self.lower(*inputs, **self.settings)
            node.outputs = (result,) if isinstance(result, Value) else tuple(result)
        for position, value in enumerate(node.outputs):
            name = self.name if isinstance(result, Value) else f"{self.name}:{position}"
            tensors[name] = value
            value.name = value.name or name
        return node

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = [x if isinstance(x, str) else x.array() for x in self.arguments]
        return reduced("call", self.name, self.op, arguments, self.settings)


def restore_call(name: str, op: str, saved: Sequence[Any], settings: Any) -> RecordedCall:
    """Remakes a pickled call, whose constants were saved as arrays."""
    arguments = tuple(x if isinstance(x, str) else held(x) for x in saved)
    return RecordedCall(name, op, LOWERINGS[op], arguments, settings)


class Version1Call:
    """Turns a call in a pickle of format version 1 into a RecordedCall.

    That version bound the settings into `lower`, some of them under other names.
    """

    def __new__(cls, name: str, op: str, lower: Any, arguments: Any) -> Any:
        renamed = {"pieces": "num_splits", "sizes": "size_splits", "widths": "pad_width"}
        bound, implied = (getattr(function, "keywords", {}) for function in (lower, LOWERINGS[op]))
        settings = {renamed.get(key, key): bound[key] for key in bound if key not in implied}
        if op in ("call", "custom"):
            settings = {"model": lower.args[0]} if op == "call" else {"op": lower.__self__}
        return RecordedCall(name, op, LOWERINGS[op], arguments, settings)


class Recording(SizedModel):
    """The calls of a `tilert.Graph` at one moment, with its inputs and outputs."""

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
        self.is_random = any(x.op == "call" and x.settings["model"].is_random for x in calls)

    def lower(self, graph: Graph, inputs: Sequence[Value], names: Sequence[str]) -> list[Value]:
        tensors = {port.name: value for port, value in zip(self.inputs, inputs, strict=True)}
        for call in self._calls:
            call.replay(graph, tensors)
        return [tensors[self._tensors[name]] for name in names]

    def tensor_names(self) -> Sequence[str]:
        return list(self._tensors)

    def with_options(self, options: Options) -> Self:
        return type(self)(*self._declared, self._calls, self._tensors, options)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced("graph", *self._declared, self._calls, self._tensors, self.options)
