"""Opens a file, its bytes or a built graph as a Model, and checks the options for reading it."""

import os
from collections.abc import Mapping
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from tilert.builder.custom import checked_operator
from tilert.builder.graph import GraphBuilder, snapshot
from tilert.dtypes import UINT8
from tilert.errors import InputError, MemoryLimitError, ModelError, UnsupportedError
from tilert.formats.identify import START_BYTES, describe_other_format, is_tflite
from tilert.garbage import rarely_collected
from tilert.host import release_free_memory
from tilert.model.base import Model, Options
from tilert.region import Array
from tilert.storage.guard import guarding
from tilert.storage.mapping import map_array

MAPPED_BYTES = 16 << 20
"""A file of this size is parsed where it lies. Reading it would take as long again as parsing."""


def load(
    source: Any, *, any_size: bool = False, custom_ops: Mapping[str, Any] | None = None
) -> Model:
    """Reads a model, for a Session or for `Graph.call`.

    `source` is the path or the bytes of an ONNX or TFLite file, or an `onnx.ModelProto`.
    """
    return open_model(source, checked_options(any_size, custom_ops))


def checked_options(any_size: Any, custom_ops: Any, *, stand_in: bool = False) -> Options:
    """Options from the arguments that a user gave. Raises InputError for one of the wrong kind."""
    try:
        operators = dict(custom_ops or {})
    except (TypeError, ValueError):
        raise InputError(
            'custom_ops must be a dict such as {"domain::OpType": tilert.custom_op(function)}, '
            f"not {custom_ops!r:.60}"
        ) from None
    for name, operator in operators.items():
        if not isinstance(name, str):
            raise InputError(f"the keys of custom_ops must be operators' names, not {name!r:.60}")
        checked_operator(operator, f"custom_ops[{name!r}]")
    return Options(checked_flag("any_size", any_size), operators, stand_in)


def checked_flag(name: str, value: Any) -> bool:
    """The setting `name` as a bool. Text is refused, since "false" would count as true."""
    if value is not None and not isinstance(value, Integral | np.bool_):
        raise InputError(f"{name} must be True or False, not {value!r:.60}")
    return bool(value)


def checked_path(name: str, value: Any) -> Path:
    """Raises InputError for what no file can be called, such as text with a NUL in it."""
    try:
        encoded = os.fsencode(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not a valid path: {value!r:.200} ({error})") from None
    if b"\0" in encoded:
        raise InputError(f"{name} is not a valid path: {value!r:.200} holds a NUL character")
    return Path(os.fsdecode(encoded))


def open_model(source: Any, options: Options | None = None) -> Model:
    """Opens any source that a Session takes. A loaded Model adds `options` to those it has."""
    options = options or Options()
    if isinstance(source, Model):
        had = source.options
        merged = Options(
            any_size=options.any_size or had.any_size,
            custom_ops={**had.custom_ops, **options.custom_ops},
            stand_in=options.stand_in or had.stand_in,
        )
        return source if merged == had else source.with_options(merged)
    if isinstance(source, GraphBuilder):
        return snapshot(source, options)
    with rarely_collected():
        return _read(source, options)


def _read(source: Any, options: Options) -> Model:
    if isinstance(source, str | os.PathLike):
        return _open_file(checked_path("the model", source), options)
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
        return _parse(_contents(path), path, options)
    except MemoryError:
        raise MemoryLimitError(f"there is not enough memory to read the model {path}") from None
    except OSError as error:
        raise ModelError(f"cannot read the model {path}: {error.strerror}") from error
    except (ModelError, UnsupportedError) as error:
        error.args = (f"{path}: {error}",)
        raise


def _contents(path: Path) -> bytes | Array:
    """A file's bytes. A large file is mapped, but not a TFLite one, whose model keeps them."""
    with suppress(OSError, ValueError):
        if (nbytes := path.stat().st_size) >= MAPPED_BYTES:
            mapped = map_array(path, UINT8, 0, (nbytes,))
            if not is_tflite(bytes(mapped[:START_BYTES])):
                return mapped
    return path.read_bytes()


def _parse(data: bytes | Array, path: Path | None, options: Options) -> Model:
    """Reads a file's bytes. Each importer is imported on first use, since that is slow."""
    if is_tflite(start := bytes(data[:START_BYTES])):
        from tilert.formats.tflite.model import TfliteModel

        return _checked(TfliteModel(bytes(data), options))
    if other := describe_other_format(start):
        raise ModelError(f"not an ONNX or TFLite model: {other}")
    from tilert.formats.onnx.model import OnnxModel, parsed

    with guarding([] if isinstance(data, bytes) else [data]):
        proto = parsed(data if isinstance(data, bytes) else data.data)
    del data  # Moving the weights to disk makes a copy of each in turn.
    model = OnnxModel.taking(proto, path, options)
    del proto
    release_free_memory()
    return _checked(model)


def _checked(model: Model) -> Model:
    model.check()
    return model
