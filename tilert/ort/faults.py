"""Finds the class that ONNX Runtime raises for a fault that tilert has refused.

All of this runs only after a failure, so it may look at the model or the feed again.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx

from tilert.errors import InputError, ModelError, TilertError, UnsupportedError, WorkerError
from tilert.formats.identify import is_tflite
from tilert.formats.onnx.model import parsed
from tilert.formats.onnx.reader import opsets_of
from tilert.formats.onnx.schemas import check_node, schema_of
from tilert.model.base import Model
from tilert.ort import exceptions
from tilert.ort.exceptions import Fail, InvalidArgument, InvalidGraph, InvalidProtobuf, NoSuchFile

Kind = type[Exception]

KNOWN_DOMAINS = "com.microsoft", "ai.onnx.ml"
"""ONNX Runtime has these operators beside ONNX's own, so a model that uses them is valid."""


def of_run(error: TilertError, model: Model, given: Any, converted: Any) -> Kind:
    """The class for a failed run. `converted` is the feed after `Feeds.converted`."""
    if isinstance(error, UnsupportedError):
        return exceptions.NotImplemented
    if isinstance(error, WorkerError):
        return exceptions.RuntimeException
    # An InputError that comes from a ModelError is a node that cannot take these shapes.
    if not isinstance(error, InputError) or isinstance(error.__cause__, ModelError):
        return Fail
    if isinstance(given, Mapping):
        if any(port.name not in given for port in model.inputs):
            return ValueError
        if any(port.name not in converted for port in model.inputs):
            return Fail
        if not all(hasattr(value, "dtype") for value in converted.values()):
            return RuntimeError
    return InvalidArgument


def of_load(error: TilertError, source: Any) -> Kind:
    """The class for a model that could not be opened."""
    is_path = isinstance(source, str | os.PathLike)
    if isinstance(error, InputError):
        return InvalidArgument if is_path or isinstance(source, bytes) else TypeError
    usual = exceptions.NotImplemented if isinstance(error, UnsupportedError) else Fail
    if not isinstance(error, ModelError | UnsupportedError):
        return usual
    if not is_path and not isinstance(source, bytes):
        return usual
    try:
        data = Path(source).read_bytes() if is_path else source
        return usual if is_tflite(data) else _of_proto(parsed(data)) or usual
    except FileNotFoundError:
        return NoSuchFile
    except (IsADirectoryError, ModelError):
        return InvalidProtobuf
    except (OSError, MemoryError):
        return Fail


def _of_proto(proto: onnx.ModelProto) -> Kind | None:
    """The class for the first structural fault of the main graph, if it has one."""
    if not proto.HasField("graph"):
        return InvalidArgument
    graph = proto.graph
    defined = {"", *(x.name for x in graph.input), *(x.name for x in graph.initializer)}
    defined.update(x.values.name for x in graph.sparse_initializer)
    defined.update(name for node in graph.node for name in node.output)
    if not all(defined.issuperset(node.input) for node in graph.node):
        return InvalidArgument
    functions = {(function.domain, function.name) for function in proto.functions}
    try:
        opsets = opsets_of(proto.opset_import)
        for node in graph.node:
            domain = "" if node.domain == "ai.onnx" else node.domain
            if schema := schema_of(domain, node.op_type, opsets.get(domain, 0)):
                check_node(node, schema)
            elif (node.domain, node.op_type) not in functions and domain not in KNOWN_DOMAINS:
                return Fail if domain else InvalidGraph
    except ModelError:
        return InvalidGraph
    except (UnsupportedError, TypeError):  # A damaged name is bytes, which ONNX does not take.
        pass
    return None
