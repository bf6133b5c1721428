"""Describes a model's inputs, outputs and metadata in ONNX Runtime's terms.

A file often declares less of an output's shape than follows from its nodes. Working that out takes
a pass over the whole model, so it waits until a program reads such a shape.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

import onnx
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError, infer_shapes

from tilert.errors import TilertError
from tilert.forking import cached_property
from tilert.formats.onnx.model import OnnxModel
from tilert.model.base import Model, Port
from tilert.ort.element_types import tensor_type
from tilert.ort.metadata import Dimensions, ModelMetadata, NodeArg
from tilert.ort.options import SessionOptions


class Description:
    def __init__(self, model: Model, options: SessionOptions) -> None:
        self._model = model
        self._proto = model.proto if isinstance(model, OnnxModel) else onnx.ModelProto()
        graph = self._proto.graph
        self._named_sizes = dict(options._named_sizes)
        """The free sizes that the options have fixed, by their names in the model."""
        self._denoted_sizes = dict(options._denoted_sizes)
        for dim in (dim for info in graph.input for dim in info.type.tensor_type.shape.dim):
            if dim.dim_param and (size := self._denoted_sizes.get(dim.denotation.lower())):
                self._named_sizes[dim.dim_param] = size
        self.inputs = self._declared(model.inputs)
        self.optional_inputs = self._declared(model.optional_inputs)
        # A Session renames an output that is listed again. ONNX Runtime does not.
        names = [info.name for info in graph.output] or [port.name for port in model.outputs]
        shapes = _OutputShapes(self._model, self._proto, self._named_sizes)
        self.outputs = [
            NodeArg(name, tensor_type(port.dtype), partial(shapes.of, position))
            for position, (name, port) in enumerate(zip(names, model.outputs, strict=True))
        ]

    def metadata(self) -> ModelMetadata:
        proto = self._proto
        return ModelMetadata(
            proto.producer_name,
            proto.graph.name,
            proto.graph.doc_string,
            proto.domain,
            proto.doc_string,
            proto.model_version,
            {entry.key: entry.value for entry in proto.metadata_props},
        )

    def _declared(self, ports: Sequence[Port]) -> list[NodeArg]:
        infos = {info.name: info for info in self._proto.graph.input}
        found = []
        for port in ports:
            info = infos.get(port.name, onnx.ValueInfoProto())
            shape = _dimensions(port, info, self._named_sizes)
            for axis, dim in enumerate(info.type.tensor_type.shape.dim):
                if not isinstance(shape[axis], int):
                    shape[axis] = self._denoted_sizes.get(dim.denotation.lower(), shape[axis])
            found.append(NodeArg(port.name, tensor_type(port.dtype), shape))
        return found


class _OutputShapes:
    """The declared shapes of a model's outputs, with what can be inferred filled in."""

    def __init__(self, model: Model, proto: onnx.ModelProto, named: Mapping[str, int]) -> None:
        self._model, self._proto, self._named_sizes = model, proto, named

    def of(self, position: int) -> Dimensions:
        port, infos = self._model.outputs[position], self._proto.graph.output
        info = infos[position] if infos else onnx.ValueInfoProto()
        declared = _dimensions(port, info, self._named_sizes)
        # ONNX's inference starts from the sizes in the file, which `any_size` has dropped.
        if port.fixed_spec() or self._model.options.any_size:
            return declared
        if self._traced:
            return self._traced[position]
        inferred = self._inferred[position] if self._inferred else None
        if inferred is None or port.shape is None:
            return declared if inferred is None else inferred
        if len(inferred) != len(declared):
            return declared
        pairs = zip(declared, inferred, strict=True)
        return [old if new is None else new for old, new in pairs]

    @cached_property
    def _traced(self) -> list[Dimensions]:
        """The exact shapes, if they follow from fixed inputs alone. Otherwise it is empty."""
        model = self._model
        specs = [spec for port in model.inputs if (spec := port.fixed_spec())]
        if len(specs) == len(model.inputs) and not model.optional_inputs:
            with suppress(TilertError):
                return [list(y.shape) for y in model.trace(specs).outputs.values()]
        return []

    @cached_property
    def _inferred(self) -> list[Dimensions | None]:
        """What ONNX's own inference finds for each output. It is empty if that fails."""
        try:
            outputs = infer_shapes(self._proto).graph.output
        except (InferenceError, ValidationError, ValueError):
            return []
        graph = self._proto.graph
        declared = (*graph.input, *graph.value_info, *graph.output)
        names = {dim.dim_param for info in declared for dim in info.type.tensor_type.shape.dim}

        def size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
            if dim.HasField("dim_value"):
                return dim.dim_value if dim.dim_value >= 0 else None
            if dim.dim_param and dim.dim_param in names:  # Any other name is made up by inference.
                return self._named_sizes.get(dim.dim_param, dim.dim_param)
            return None

        tensors = (info.type.tensor_type for info in outputs)
        return [list(map(size, x.shape.dim)) if x.HasField("shape") else None for x in tensors]


def _dimensions(port: Port, info: onnx.ValueInfoProto, named: Mapping[str, int]) -> Dimensions:
    """The port's sizes, with the names that `info` has for the free ones. No rank gives []."""
    symbols = dict(enumerate(dim.dim_param for dim in info.type.tensor_type.shape.dim))

    def free(axis: int) -> int | str | None:
        symbol = symbols.get(axis)
        return named.get(symbol, symbol) if symbol else None

    return [free(axis) if size is None else size for axis, size in enumerate(port.shape or ())]
