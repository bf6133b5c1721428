"""Opens a model, and works out a Session's settings, from the arguments of an InferenceSession."""

import inspect
import os
import warnings
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import onnx
from onnx import numpy_helper

from tilert.errors import InputError, ModelError
from tilert.formats import checked_options, checked_path, open_model
from tilert.formats.onnx.model import OnnxModel, parsed
from tilert.formats.onnx.tensors import dtype_of
from tilert.host import usable_cores
from tilert.model.base import Model
from tilert.ort.environment import DEFAULTS
from tilert.ort.options import SessionOptions
from tilert.ort.values import OrtValue
from tilert.session import Session

SETTINGS = tuple(inspect.signature(Session).parameters)[1:]
"""The keywords that are passed on to the Session."""
WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
"""The configuration entry that says where the weights lie of a model that is given as bytes."""


def session_settings(options: SessionOptions, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """tilert's own settings among `keywords`, over those that follow from the options.

    Other keywords are passed over, as in ONNX Runtime, with a warning for a likely misspelling.
    """
    for name in keywords:
        if name not in SETTINGS and (meant := get_close_matches(name, SETTINGS, 1, 0.8)):
            warnings.warn(f"{name}= has no effect. Did you mean {meant[0]}=?", stacklevel=3)
    threads = options.intra_op_num_threads if options.use_per_session_threads else DEFAULTS.threads
    own = {name: keywords[name] for name in SETTINGS if name in keywords}
    return {"workers": workers_for(threads), "seed": DEFAULTS.seed} | own


def workers_for(threads: int) -> int | None:
    """One thread is the caller's own. As many as there are cores leave the choice to the plan."""
    if threads == 1:
        return 0
    return threads if 1 < threads < usable_cores() else None


def load_model(source: Any, options: SessionOptions, settings: Mapping[str, Any]) -> Model:
    """Opens anything that a Session takes, with the weights that the options supply."""
    stand_in = settings.get("unsupported") == "dummy"
    reading = checked_options(
        settings.get("any_size"), settings.get("custom_ops"), stand_in=stand_in
    )
    folder = options._entries.get(WEIGHTS_FOLDER) if isinstance(source, bytes) else None
    if not options._weights and not folder:
        return open_model(source, reading)
    proto, path = _read(source)
    _replace_weights(proto.graph, options._weights)
    # External weights are looked for beside the model's path, of which only the folder matters.
    model = OnnxModel.taking(proto, Path(folder, "model.onnx") if folder else path, reading)
    model.check()
    return model


def _read(source: Any) -> tuple[onnx.ModelProto, Path | None]:
    if isinstance(source, bytes):
        return parsed(source), None
    if not isinstance(source, str | os.PathLike):
        raise InputError("weights can be added only to the path or the bytes of an ONNX file")
    path = checked_path("the model", source)
    try:
        return parsed(path.read_bytes()), path
    except OSError as error:
        raise ModelError(f"cannot read the model {path}: {error.strerror}") from error


def _replace_weights(graph: onnx.GraphProto, weights: Mapping[str, OrtValue]) -> None:
    """Names that the model lacks are passed over, since one set of options may serve several."""
    for tensor in graph.initializer:
        if tensor.name in weights:
            array = weights[tensor.name].numpy()
            dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
            if (array.dtype, array.shape) != (dtype, shape):
                raise InputError(
                    f'the weight "{tensor.name}" is {dtype} {shape} in the model, '
                    f"but the options give {array.dtype} {array.shape}"
                )
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
