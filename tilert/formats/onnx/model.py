"""An ONNX file as a Model: it reads the ports at load, and traces the nodes for each shape."""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import onnx
from google.protobuf.message import DecodeError

from tilert.errors import ModelError, UnsupportedError
from tilert.formats.names import unused_name
from tilert.formats.onnx.embedded import serialised, slimmed
from tilert.formats.onnx.external import ExternalWeights, Fingerprints
from tilert.formats.onnx.reader import Reader, opsets_of
from tilert.formats.onnx.schemas import typed_outputs
from tilert.formats.onnx.tensors import port_of
from tilert.formats.onnx.tracer import OnnxTracer
from tilert.graph.core import Graph, Value
from tilert.model.any_size.model import SizedModel
from tilert.model.base import Options, Port
from tilert.ops.base import require
from tilert.pickling import reduced

FIRST_IR_WITH_DEFAULTS = 4
"""Files of earlier IR versions had to list every weight as an input, so theirs are constants."""


class OnnxModel(SizedModel):
    def __init__(
        self, proto: onnx.ModelProto, files: ExternalWeights | Path | None, options: Options
    ) -> None:
        """Nobody may change `proto` afterwards.

        `files` may be just the model's path, or None. Pickles of format version 1 that were
        written by cloudpickle hold that release's `from_bytes`, which passes these.
        """
        graph = proto.graph
        require(graph.output, "not an ONNX or TFLite model, or one without outputs")
        self.proto = proto
        """In a large model it lacks the weights' contents. See `embedded.py`."""
        self._external = files if isinstance(files, ExternalWeights) else ExternalWeights(files)
        reader = Reader(options, self._external, proto.functions)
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
        """An output that the file lists twice gets a new name, which maps to its tensor's name."""
        listed, taken = set(), set(self.tensor_names())
        for position, port in enumerate(outputs):
            if port.name in listed:
                outputs[position] = replace(port, name=unused_name(port.name, taken))
                self._repeated[outputs[position].name] = port.name
            listed.add(port.name)
        self.is_random = reader.is_random
        super().__init__(inputs, outputs, options, self._with_defaults())

    @classmethod
    def from_bytes(
        cls, data: bytes, path: Path | None, options: Options, pickled: Fingerprints | None = None
    ) -> Self:
        """Parses a file's bytes. External weights are looked for beside `path`.

        Pickles of format version 1 call this method by name, with the first three arguments.
        """
        return cls.taking(parsed(data), path, options, pickled)

    @classmethod
    def taking(
        cls,
        proto: onnx.ModelProto,
        path: Path | None,
        options: Options,
        pickled: Fingerprints | None = None,
    ) -> Self:
        """The model of a proto that the caller has no further use for."""
        proto, stash = slimmed(proto)
        return cls(proto, ExternalWeights(path, pickled, stash), options)

    @classmethod
    def from_proto(cls, proto: onnx.ModelProto, options: Options) -> Self:
        own = onnx.ModelProto()
        own.CopyFrom(proto)
        return cls.taking(own, None, options)

    def lower(self, graph: Graph, inputs: Sequence[Value], names: Sequence[str]) -> list[Value]:
        scope = dict(zip(self._body.inputs, inputs, strict=True))
        tensors = [self._repeated.get(name, name) for name in names]
        results = OnnxTracer(graph, self.options).run(self._body, scope, tensors)
        for name, result in zip(names, results, strict=True):
            if not isinstance(result, Value):
                raise UnsupportedError(f'"{name}" is not a tensor, so it cannot be an output')
        return results

    def feeding(self, names: Sequence[str]) -> Self:
        """The variant has this model's very weights, so their plans share them in memory."""
        variant, body = copy(self), self._body
        ports = {port.name: port for port in self.optional_inputs}
        variant._redeclare([*self.inputs, *map(ports.pop, names)], list(ports.values()))
        kept = {name: x for name, x in body.constants.items() if name not in names}
        variant._body = replace(body, inputs=(*body.inputs, *names), constants=kept)
        return variant

    def _with_defaults(self) -> list[Port]:
        """The inputs that have an initializer. One with no valid type has its initializer's."""
        ports = {}
        for info in (
            self.proto.graph.input if self.proto.ir_version >= FIRST_IR_WITH_DEFAULTS else ()
        ):
            if default := self._body.constants.get(info.name):
                ports[info.name] = Port(info.name, *default.spec)
                with suppress(ModelError, UnsupportedError):
                    ports[info.name] = port_of(info)
        return list(ports.values())

    def tensor_names(self) -> Sequence[str]:
        made = [name for step in self._body.steps for name in step.outputs if name]
        return [*made, *self._body.inputs, *self._body.constants]

    def with_options(self, options: Options) -> Self:
        return type(self)(self.proto, self._external, options)

    def __reduce__(self) -> tuple[Any, ...]:
        data, external = serialised(self.proto, self._external), self._external
        return reduced("onnx", data, external.model, self.options, external.fingerprints())


def parsed(data: Any) -> onnx.ModelProto:
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError:
        raise ModelError("not an ONNX or TFLite model, or a damaged or cut-off one") from None
