"""From a file to a Model."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilert.errors import InputError, MemoryLimitError, ModelError, UnsupportedError
from tilert.formats.identify import describe_stranger, is_tflite
from tilert.graph.builder import Builder, snapshot
from tilert.graph.model import Model, Options


def load(
    source: Any, *, any_size: bool = False, custom_ops: Mapping[str, Any] | None = None
) -> Model:
    """Reads a model, for a Session or for `Graph.call`.

    `source` is the path or the bytes of an ONNX or TFLite file, or an `onnx.ModelProto`.
    """
    return open_model(source, Options(any_size, dict(custom_ops or {})))


def open_model(source: Any, options: Options | None = None) -> Model:
    """Takes all that a Session does. A loaded Model keeps the options that it has, too."""
    options = options or Options()
    if isinstance(source, Model):
        had = source.options
        merged = replace(
            options,
            any_size=options.any_size or had.any_size,
            custom_ops={**had.custom_ops, **options.custom_ops},
            stand_in=options.stand_in or had.stand_in,
        )
        return source if merged == had else source.with_options(merged)
    if isinstance(source, Builder):
        return snapshot(source, options)
    if isinstance(source, str | os.PathLike):
        return _open_file(Path(source), options)
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse(bytes(source), None, options)
    if type(source).__name__ == "ModelProto":
        from tilert.formats.onnx.model import OnnxModel

        return _checked(OnnxModel.from_proto(source, options))
    raise InputError(
        "a model is a path, bytes, an onnx.ModelProto or a tilert.Graph, "
        f"not {type(source).__name__}"
    )


def _open_file(path: Path, options: Options) -> Model:
    try:
        with path.open("rb") as file:
            _refuse_stranger(file.peek())  # a checkpoint may be larger than memory
            data = file.read()
        return _parse(data, path, options)
    except MemoryError:
        raise MemoryLimitError(f"there is not enough memory to read the model {path}") from None
    except OSError as error:
        raise ModelError(f"cannot read the model {path}: {error.strerror}") from error
    except (ModelError, UnsupportedError) as error:
        error.args = (f"{path}: {error}",)
        raise


def _parse(data: bytes, path: Path | None, options: Options) -> Model:
    """The importers are imported here, since each brings a heavy library."""
    if is_tflite(data):
        from tilert.formats.tflite.model import TfliteModel

        return _checked(TfliteModel(data, options))
    _refuse_stranger(data)
    from tilert.formats.onnx.model import OnnxModel

    return _checked(OnnxModel.from_bytes(data, path, options))


def _refuse_stranger(start: bytes) -> None:
    if not is_tflite(start) and (stranger := describe_stranger(start)):
        raise ModelError(f"not an ONNX or TFLite model: {stranger}")


def _checked(model: Model) -> Model:
    model.check()
    return model
