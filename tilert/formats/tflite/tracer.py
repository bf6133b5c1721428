"""Tracing TFLite subgraphs into a Graph.

Quantised models need no operators of their own. An operator's inputs are dequantised, it computes
in float32, and its results are quantised as its output tensors declare. `quantised.py` has the
exceptions.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilert.dtypes import kind, type_name, zero_of
from tilert.formats import limits
from tilert.formats.tflite.quantised import dequantised, input_values
from tilert.formats.tflite.records import Operator, Subgraph
from tilert.formats.tflite.registry import IMPORTERS, OpContext
from tilert.formats.tflite.tensors import TensorRecord
from tilert.graph.core import Graph, Value
from tilert.lowering import compose
from tilert.lowering.quantisation import quantise
from tilert.model.base import Options
from tilert.ops.base import TensorSpec, require
from tilert.ops.dummy import Dummy


@dataclass(frozen=True)
class TfliteTracer:
    """Adds a model's subgraphs to graphs."""

    subgraphs: Sequence[Subgraph]
    options: Options
    depth: int = 0
    """How many calls of subgraphs are under way around those that it makes."""

    def call(
        self,
        graph: Graph,
        index: int,
        inputs: Sequence[Value],
        wanted: Sequence[TensorRecord] | None = None,
    ) -> list[Value]:
        """The outputs of a subgraph, or its `wanted` tensors."""
        subgraph = self.subgraphs[index]
        limits.count_nodes(graph, len(subgraph.operators))
        limits.check(self.depth, limits.DEPTH, "levels of subgraphs")
        suit = [x.dtype for x in inputs] == [x.dtype for x in subgraph.inputs]
        require(suit, f"subgraph {index} takes inputs of another number or type")
        call = _SubgraphCall(graph, replace(self, depth=self.depth + 1))
        return call.trace(subgraph, inputs, subgraph.outputs if wanted is None else wanted)

    def passed_on(self, index: int) -> set[int]:
        """The positions at which a subgraph's output is its input, unchanged."""
        subgraph = self.subgraphs[index]
        written = {tensor for operator in subgraph.operators for tensor in operator.outputs}
        positions = {tensor: n for n, tensor in enumerate(subgraph.inputs) if tensor not in written}
        return {n for n, tensor in enumerate(subgraph.outputs) if positions.get(tensor) == n}


class _SubgraphCall:
    """One trace of one subgraph."""

    def __init__(self, graph: Graph, inner: TfliteTracer) -> None:
        """`inner` traces the subgraphs that this one calls."""
        self._graph, self._inner, self._options = graph, inner, inner.options
        self._scope: dict[Any, Value] = {}
        """By TensorRecord its value, and by (TensorRecord,) its real value."""

    def trace(
        self, subgraph: Subgraph, inputs: Sequence[Value], wanted: Sequence[TensorRecord]
    ) -> list[Value]:
        self._scope.update(zip(subgraph.inputs, inputs, strict=True))
        with self._graph.holding(self._scope):
            for operator in subgraph.operators:
                self._add(operator)
        return [self._stored(x) for x in wanted]

    def _add(self, operator: Operator) -> None:
        given = [self._stored(x) for x in operator.inputs if x]
        with self._graph.node(operator.name, operator.kind, given) as shown:
            results = self._lower(operator, given)
            count = len(operator.outputs)
            require(len(results) == count, f"it makes {len(results)} outputs, not {count}")
            shown.outputs = tuple(map(self._store, operator.outputs, results))

    def _lower(self, operator: Operator, given: list[Value]) -> Sequence[Value]:
        if custom := self._options.custom_ops.get(operator.kind):
            return [custom.lower(*(self._real(x) for x in operator.inputs if x))]
        importer = IMPORTERS.get((operator.kind, operator.is_custom))
        if importer is None:
            return [self._stand_in(operator, tensor, given) for tensor in operator.outputs]
        context = OpContext(self._graph, operator, self._inner)
        arguments = input_values(operator, importer.sees, self._stored, self._real)
        result = importer.function(context, *arguments, **operator.options)
        return [result] if isinstance(result, Value) else list(result)

    def _stand_in(self, operator: Operator, tensor: TensorRecord, given: list[Value]) -> Value:
        """It has the declared shape, or else the first input's."""
        is_declared = tensor.signature == tensor.shape and not self._options.any_size
        shape = tensor.shape if is_declared or not given else given[0].shape
        return self._graph.add(Dummy(TensorSpec(shape, tensor.dtype), operator.kind), *given)

    def _stored(self, tensor: TensorRecord) -> Value:
        scope = self._scope
        if tensor not in scope:
            constant = tensor.constant
            scope[tensor] = self._graph.constant(constant) if constant else self._blank(tensor)
        return scope[tensor]

    def _blank(self, tensor: TensorRecord) -> Value:
        """A variable as every run finds it, or a tensor without cells."""
        zero = np.array(zero_of(tensor.dtype), tensor.dtype)
        cell = self._graph.constant(tensor.quantisation.zero_point if tensor.quantisation else zero)
        return compose.expand(cell, tensor.shape)

    def _real(self, tensor: TensorRecord) -> Value:
        if not tensor.quantisation:
            return self._stored(tensor)
        scope = self._scope
        if (tensor,) not in scope:
            scope[tensor,] = dequantised(self._stored(tensor), tensor.quantisation)
        return scope[tensor,]

    def _store(self, tensor: TensorRecord, value: Value) -> Value:
        if tensor.quantisation and kind(value.dtype) == "f":
            scale, zero_point, axis = tensor.quantisation
            value = quantise(value, scale, zero_point, tensor.dtype, axis=axis)
        if value.dtype != tensor.dtype:
            made, declared = type_name(value.dtype), type_name(tensor.dtype)
            require(False, f'it gives {made}, but "{tensor.name}" is declared as {declared}')
        limits.check_tensor(value.spec)
        self._scope[tensor] = value
        return value
