"""An ONNX file as a Model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import onnx
from google.protobuf.message import DecodeError

import tilert.formats.onnx.operators  # noqa: F401
from tilert.errors import ModelError, UnsupportedError
from tilert.formats.onnx.registry import IMPORTERS, Context
from tilert.formats.onnx.tensors import attribute_of, constant_of, dtype_of
from tilert.graph.core import Graph, Value
from tilert.graph.model import Model, Options, Port


class _Node(NamedTuple):
    name: str
    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]


class OnnxModel(Model):
    def __init__(self, proto: onnx.ModelProto, path: Path | None, options: Options) -> None:
        self._proto, self._path = proto, path
        versions = {entry.domain or "ai.onnx": entry.version for entry in proto.opset_import}
        self._opset = versions.get("ai.onnx", 1)
        self._weights = {tensor.name: constant_of(tensor) for tensor in proto.graph.initializer}
        self._nodes = [_read_node(node) for node in proto.graph.node]
        self._refuse_unknown()
        inputs = [_port(info) for info in proto.graph.input if info.name not in self._weights]
        super().__init__(inputs, [_port(info) for info in proto.graph.output], options)

    @classmethod
    def from_bytes(cls, data: bytes, path: Path | None, options: Options) -> Self:
        try:
            proto = onnx.ModelProto.FromString(data)
        except DecodeError:
            raise ModelError("not an ONNX or TFLite model, or a damaged or cut-off one") from None
        if not proto.graph.output:
            raise ModelError("not an ONNX or TFLite model, or one without outputs")
        return cls(proto, path, options)

    @classmethod
    def from_proto(cls, proto: onnx.ModelProto, options: Options) -> Self:
        return cls.from_bytes(proto.SerializeToString(), None, options)

    def build(self, graph: Graph, inputs: Sequence[Value], names: Sequence[str]) -> list[Value]:
        scope = {name: graph.constant(constant) for name, constant in self._weights.items()}
        scope |= {port.name: value for port, value in zip(self.inputs, inputs, strict=True)}
        for node in self._nodes:
            arguments = [scope[name] if name else None for name in node.inputs]
            given = (value for value in arguments if value is not None)
            with graph.node(node.name, node.op_type, given) as shown:
                context = Context(graph, self._opset, len(node.outputs), self.options)
                result = IMPORTERS[node.op_type].function(context, *arguments, **node.attributes)
                shown.outputs = (result,) if isinstance(result, Value) else tuple(result)
            scope.update(zip(node.outputs, shown.outputs, strict=False))
        return [scope[name] for name in names]

    def tensor_names(self) -> Sequence[str]:
        return [name for node in self._nodes for name in node.outputs if name]

    def with_options(self, options: Options) -> Self:
        return type(self)(self._proto, self._path, options)

    def _refuse_unknown(self) -> None:
        missing = set()
        for node in self._nodes:
            if importer := IMPORTERS.get(node.op_type):
                unread = node.attributes.keys() - importer.attributes
                missing |= {f'attribute "{name}" of {node.op_type}' for name in unread}
            else:
                missing.add(f"operator {node.op_type}")
        if missing:
            raise UnsupportedError("tilert does not support " + ", ".join(sorted(missing)))


def _read_node(node: onnx.NodeProto) -> _Node:
    op_type = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}::{node.op_type}"
    attributes = {attribute.name: attribute_of(attribute) for attribute in node.attribute}
    name = node.name or next(iter(node.output), op_type)
    return _Node(name, op_type, tuple(node.input), tuple(node.output), attributes)


def _port(info: onnx.ValueInfoProto) -> Port:
    if not info.type.HasField("tensor_type"):
        raise UnsupportedError(f'"{info.name}", which is not a tensor')
    tensor = info.type.tensor_type
    sizes = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None
        for dim in tensor.shape.dim
    )
    return Port(info.name, sizes if tensor.HasField("shape") else None, dtype_of(tensor.elem_type))
