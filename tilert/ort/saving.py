"""Writes a loaded model out again, for `optimized_model_filepath`.

tilert optimises a model for each shape, into operators that ONNX lacks. So the file holds the graph
as it was loaded, which any runtime can read, with all of its weights.
"""

import warnings
from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx import TensorProto, numpy_helper

from tilert.errors import InputError
from tilert.formats import checked_path
from tilert.formats.onnx.embedded import serialised
from tilert.formats.onnx.external import point_to
from tilert.formats.onnx.model import OnnxModel
from tilert.formats.onnx.tensors import constant_of
from tilert.model.base import Model
from tilert.ort.options import SessionOptions
from tilert.storage.atomic import replacing

FORMAT = "session.save_model_format"
WEIGHTS_FILE = "session.optimized_model_external_initializers_file_name"
MIN_BYTES = "session.optimized_model_external_initializers_min_size_in_bytes"
"""Configuration entries: "ONNX" or "ORT", a file beside the model for its weights, and the size
from which a weight goes there."""
DEFAULT_MIN_BYTES = 1024
EMBEDDED_BYTES = 2**31 - 2**26
"""The most bytes of weights that the model's own file takes. Protobuf's limit is 2 GiB in all."""


def save_model(model: Model, options: SessionOptions) -> None:
    path, entries = checked_path("the file", options.optimized_model_filepath), options._entries
    if entries.get(FORMAT, path.suffix[1:]).upper() == "ORT" or not isinstance(model, OnnxModel):
        message = (
            f"{path} is not written: tilert writes only an ONNX model, and only in ONNX's format. "
            "Give optimized_model_filepath a .onnx name, or leave it empty."
        )
        warnings.warn(message, stacklevel=4)
        return
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    tensors = list(_tensors(proto))
    for tensor in tensors:
        if tensor.data_location == TensorProto.EXTERNAL:
            array = constant_of(tensor, model._external).array()
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    is_huge = sum(len(tensor.raw_data) for tensor in tensors) > EMBEDDED_BYTES
    try:
        if location := entries.get(WEIGHTS_FILE) or is_huge * f"{path.name}.data":
            min_bytes = int(entries.get(MIN_BYTES, DEFAULT_MIN_BYTES))
            _move_out(tensors, max(min_bytes, 1), path.parent, location)
        with replacing(path) as file:
            file.write(proto.SerializeToString())
    except OSError as error:
        raise InputError(f"cannot write the model to {path}: {error.strerror}") from error


def model_bytes(model: Model) -> bytes | None:
    """The contents of an ONNX model's file, made anew so that a session need not hold them."""
    return serialised(model.proto, model._external) if isinstance(model, OnnxModel) else None


def _move_out(tensors: list[TensorProto], min_bytes: int, folder: Path, location: str) -> None:
    """Writes the tensors that are large enough to one file, and makes them point there."""
    with replacing(folder / location) as file:
        for tensor in tensors:
            if len(data := tensor.raw_data) >= min_bytes:
                point_to(tensor, location, file.tell(), len(data))
                file.write(data)


def _tensors(proto: onnx.ModelProto) -> Iterator[TensorProto]:
    """Every tensor of the model, in attributes, subgraphs and functions too."""
    graphs = [proto.graph]
    nodes = [node for function in proto.functions for node in function.node]
    while graphs or nodes:
        sparse: list[onnx.SparseTensorProto] = []
        if graphs:
            graph = graphs.pop()
            yield from graph.initializer
            sparse += graph.sparse_initializer
            nodes += graph.node
        else:
            for attribute in nodes.pop().attribute:
                yield from [attribute.t] * attribute.HasField("t") + list(attribute.tensors)
                sparse += [attribute.sparse_tensor] * attribute.HasField("sparse_tensor")
                graphs += [attribute.g] * attribute.HasField("g") + list(attribute.graphs)
        for tensor in sparse:
            yield from (tensor.values, tensor.indices)
