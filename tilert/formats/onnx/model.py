"""An ONNX file as a Model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import onnx
from google.protobuf.message import DecodeError

from tilert.errors import ModelError, UnsupportedError
from tilert.formats.names import unused_name
from tilert.formats.onnx.external import ExternalWeights, Fingerprint
from tilert.formats.onnx.reader import Reader, opsets_of
from tilert.formats.onnx.schemas import typed_outputs
from tilert.formats.onnx.tensors import port_of
from tilert.formats.onnx.tracer import OnnxTracer
from tilert.graph.core import Graph, Value
from tilert.model.any_size.model import SizedModel
from tilert.model.base import Options, Port
from tilert.ops.base import require


class OnnxModel(SizedModel):
    def __init__(self, proto: onnx.ModelProto, external: ExternalWeights, options: Options) -> None:
        """Nobody may change `proto` afterwards."""
        graph = proto.graph
        require(graph.output, "not an ONNX or TFLite model, or one without outputs")
        self.proto = proto
        self._external = external
        reader = Reader(options, external, proto.functions)
        self._body = reader.body(graph, opsets_of(proto.opset_import))
        require(all(self._body.inputs + self._body.outputs), "an input or output has no name")
        self._body.require_defined()
        inputs: list[Port] = []
        outputs: list[Port] = []
        for info in graph.input:
            if info.name not in self._body.constants:
                with reader.noting():
                    inputs.append(port_of(info))
        for info in typed_outputs(proto):
            with reader.noting():
                outputs.append(port_of(info))
        reader.refuse_missing()
        self._repeated: dict[str, str] = {}
        """An output that is listed again gets a name of its own. This maps it to the tensor's."""
        listed, taken = set(), set(self.tensor_names())
        for position, port in enumerate(outputs):
            if port.name in listed:
                outputs[position] = replace(port, name=unused_name(port.name, taken))
                self._repeated[outputs[position].name] = port.name
            listed.add(port.name)
        super().__init__(inputs, outputs, options)

    @classmethod
    def from_bytes(
        cls,
        data: bytes,
        path: Path | None,
        options: Options,
        pickled: Mapping[str, Fingerprint] | None = None,
    ) -> Self:
        """External weights are looked for beside `path`.

        Pickles call this. Those of earlier releases pass no fingerprints of the weights.
        """
        try:
            proto = onnx.ModelProto.FromString(data)
        except DecodeError:
            raise ModelError("not an ONNX or TFLite model, or a damaged or cut-off one") from None
        return cls(proto, ExternalWeights(path, pickled), options)

    @classmethod
    def from_proto(cls, proto: onnx.ModelProto, options: Options) -> Self:
        own = onnx.ModelProto()
        own.CopyFrom(proto)
        return cls(own, ExternalWeights(None), options)

    def lower(self, graph: Graph, inputs: Sequence[Value], names: Sequence[str]) -> list[Value]:
        scope = dict(zip(self._body.inputs, inputs, strict=True))
        tensors = [self._repeated.get(name, name) for name in names]
        results = OnnxTracer(graph, self.options).run(self._body, scope, tensors)
        for name, result in zip(names, results, strict=True):
            if not isinstance(result, Value):
                raise UnsupportedError(f'"{name}" is not a tensor, so it cannot be an output')
        return results

    def tensor_names(self) -> Sequence[str]:
        made = [name for step in self._body.steps for name in step.outputs if name]
        return [*made, *self._body.inputs, *self._body.constants]

    def with_options(self, options: Options) -> Self:
        return type(self)(self.proto, self._external, options)

    def __reduce__(self) -> tuple[Any, ...]:
        data, external = self.proto.SerializeToString(), self._external
        return self.from_bytes, (data, external.model, self.options, external.fingerprints())
