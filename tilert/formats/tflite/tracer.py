"""Tracing TFLite subgraphs into a Graph.

Quantised models need no operators of their own. An operator's inputs are dequantised, it computes
in float32, and its results are quantised as its output tensors declare. `quantised.py` has the
exceptions.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilert.dtypes import TEXT, kind, type_name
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


class TfliteTracer:
    """One trace of a model."""

    def __init__(self, graph: Graph, subgraphs: Sequence[Subgraph], options: Options) -> None:
        self._graph, self._subgraphs, self._options = graph, subgraphs, options
        self._scopes: list[dict[Any, Value]] = []
        """For each call under way: by TensorRecord its value, and by (Tensor,) its real value."""
        self._count = 0

    def call(
        self, index: int, inputs: Sequence[Value], wanted: Sequence[TensorRecord] | None = None
    ) -> list[Value]:
        """The outputs of a subgraph, or its `wanted` tensors."""
        subgraph = self._subgraphs[index]
        self._count += len(subgraph.operators) + 1
        limits.check(self._count, limits.NODES, "nodes, with loops unrolled")
        limits.check(len(self._scopes), limits.DEPTH, "levels of subgraphs")
        suit = [x.dtype for x in inputs] == [x.dtype for x in subgraph.inputs]
        require(suit, f"subgraph {index} takes inputs of another number or type")
        self._scopes.append(dict(zip(subgraph.inputs, inputs, strict=True)))
        with self._graph.holding(self._scopes[-1]):
            for operator in subgraph.operators:
                self._add(operator)
        results = [self._stored(x) for x in (subgraph.outputs if wanted is None else wanted)]
        self._scopes.pop()
        return results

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
        context = OpContext(self._graph, operator, self.call)
        arguments = input_values(operator, importer.sees, self._stored, self._real)
        result = importer.function(context, *arguments, **operator.options)
        return [result] if isinstance(result, Value) else list(result)

    def _stand_in(self, operator: Operator, tensor: TensorRecord, given: list[Value]) -> Value:
        """It has the declared shape, or else the first input's."""
        is_declared = tensor.signature == tensor.shape and not self._options.any_size
        shape = tensor.shape if is_declared or not given else given[0].shape
        return self._graph.add(Dummy(TensorSpec(shape, tensor.dtype), operator.kind), *given)

    def _stored(self, tensor: TensorRecord) -> Value:
        scope = self._scopes[-1]
        if tensor not in scope:
            constant = tensor.constant
            scope[tensor] = self._graph.constant(constant) if constant else self._blank(tensor)
        return scope[tensor]

    def _blank(self, tensor: TensorRecord) -> Value:
        """A variable as every run finds it, or a tensor without cells."""
        zero = np.array("" if tensor.dtype == TEXT else 0, tensor.dtype)
        cell = self._graph.constant(tensor.quantisation.zero_point if tensor.quantisation else zero)
        return compose.expand(cell, tensor.shape)

    def _real(self, tensor: TensorRecord) -> Value:
        if not tensor.quantisation:
            return self._stored(tensor)
        scope = self._scopes[-1]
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
        self._scopes[-1][tensor] = value
        return value
