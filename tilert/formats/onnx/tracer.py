"""Adds Bodies to a Graph. This runs for every new input shape, so it does little for each node."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilert.errors import ModelError, TilertError, UnsupportedError
from tilert.formats import limits
from tilert.formats.onnx.body import Body, BodyNode
from tilert.formats.onnx.containers import EmptyOptional, TensorSequence
from tilert.formats.onnx.registry import Context
from tilert.graph.core import Graph, Value
from tilert.model.base import Options
from tilert.ops.base import require

IMPORTER_ERRORS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
"""What Python raises when an importer is given something that no valid model holds."""


class OnnxTracer:
    def __init__(self, graph: Graph, options: Options, *, shown: bool = True) -> None:
        self.graph = graph
        self.options = options
        self._shown = shown

    def call(self, body: Body, inputs: Sequence[Any], *, shown: bool) -> list[Any]:
        """A function's outputs. Unless `shown`, its values belong to the node that calls it."""
        scope = dict.fromkeys(body.inputs) | dict(zip(body.inputs, inputs, strict=False))
        outer, self._shown = self._shown, self._shown and shown
        try:
            return self.run(body, scope, body.outputs)
        finally:
            self._shown = outer

    def run(self, body: Body, scope: dict[str, Any], names: Sequence[str]) -> list[Any]:
        """The tensors called `names`. `scope` holds the inputs and captures, and is used up."""
        graph, (constants, steps) = self.graph, body.schedule(names)
        limits.count_nodes(graph, len(steps))
        for name, constant in constants.items():
            value = scope[name] = Value(graph, constant.spec, constant=constant)
            value.name = name if self._shown else ""
        lower = self._show if self._shown else self._lower
        with graph.holding(scope):
            for step, finished in steps:
                inputs = [scope[name] if name else None for name in step.inputs]
                scope.update(zip(step.outputs, lower(step, inputs, scope), strict=False))
                for name in finished:
                    scope.pop(name, None)
        return [scope[name] if name else None for name in names]

    def _show(self, step: BodyNode, inputs: list[Any], scope: dict[str, Any]) -> Sequence[Any]:
        """Lowers a step as a node that errors and profiles name."""
        tensors = [x for x in inputs if isinstance(x, Value)]
        with self.graph.node(step.name, step.op_type, tensors) as node:
            if step.tensors_only and len(tensors) < len(inputs):
                plain = not any(isinstance(x, TensorSequence | EmptyOptional) for x in inputs)
                require(plain, "it takes tensors, not sequences or optionals")
            results, outputs = self._lower(step, inputs, scope), []
            for name, value in zip(step.outputs, results, strict=False):
                if name and isinstance(value, Value):
                    limits.check_tensor(value.spec)
                    value.name = value.name or name
                    outputs.append(value)
            node.outputs = tuple(outputs)
        return results

    def _lower(self, step: BodyNode, inputs: list[Any], scope: dict[str, Any]) -> Sequence[Any]:
        keywords = step.attributes
        if step.subgraphs:
            bodies = step.subgraphs.items()
            keywords = keywords | {name: self._attribute(body, scope) for name, body in bodies}
        outputs = len(step.outputs)
        context = Context(self, self.graph, self.options, step.op_type, step.opset, outputs)
        try:
            result = step.lower(context, *inputs, **keywords)
        except IMPORTER_ERRORS as error:
            if isinstance(error, TilertError):
                raise
            raise ModelError(f"its inputs or attributes do not suit it ({error!r})") from error
        if isinstance(result, Value | TensorSequence | EmptyOptional):
            result = (result,)
        if len(result) < outputs:
            raise UnsupportedError(f"tilert does not compute its output {len(result) + 1}")
        return result  # type: ignore[no-any-return]

    def _attribute(self, body: Body, scope: dict[str, Any]) -> "GraphAttribute":
        captured = [scope[name] for name in body.captures]
        return GraphAttribute(self.graph, DetachedBody(body, self.options, self._shown), captured)


@dataclass(frozen=True)
class DetachedBody:
    """A Body that can be added to any graph, even after the trace that met it."""

    body: Body
    options: Options
    shown: bool
    """Whether errors and profiles name its nodes, rather than the node of a function around it."""

    def __call__(self, graph: Graph, inputs: Sequence[Any]) -> list[Any]:
        """`inputs` are those of the body, and then the values that it captures."""
        body, count = self.body, len(inputs) - len(self.body.captures)
        require(len(body.inputs) == count, f"its subgraph must take {count} inputs")
        require(all(body.outputs), "an output of its subgraph has no name")
        scope = dict(zip((*body.inputs, *body.captures), inputs, strict=True))
        tracer = OnnxTracer(graph, self.options, shown=self.shown or not graph.current)
        return tracer.run(body, scope, body.outputs)


@dataclass(frozen=True)
class GraphAttribute:
    """What an importer gets for a graph attribute. Each call adds the subgraph's nodes anew."""

    graph: Graph
    subgraph: DetachedBody
    captured: list[Any]

    @property
    def body(self) -> Body:
        return self.subgraph.body

    def __call__(self, *inputs: Any) -> list[Any]:
        return self.subgraph(self.graph, [*inputs, *self.captured])
