"""Weights that a model keeps in files beside it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnx

from tilert.errors import ModelError
from tilert.ops.base import require


def locate(tensor: onnx.TensorProto, size: int, model: Path | None) -> Callable[[], bytes]:
    """Checks that the tensor's `size` bytes are there, and returns the way to read them."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, who = entries.get("location", ""), f'"{tensor.name}"'
    if model is None:
        raise ModelError(f"{who} is stored in the file {location!r}: load the model by its path")
    try:
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
        path = _inside(model, location)
        available = path.stat().st_size
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ModelError(f"cannot read {who} from {location!r}: {reason}") from None
    require(path.is_file(), f"{who} is stored in {location!r}, which is not a file")
    require(length == size, f"{who} has {length} bytes, but its shape needs {size}")
    require(0 <= offset <= available - size, f"{path} is cut off: it does not hold all of {who}")
    return partial(_read, path, offset, size)


def _inside(model: Path, location: str) -> Path:
    """The real path of a file in the model's folder.

    Where the model is itself a link, as in the Hugging Face cache, its weights may be links into
    the folder that it really lies in.
    """
    relative = Path(location)
    path = (model.parent / relative).resolve()
    folders = model.parent.resolve(), model.resolve().parent
    if relative.anchor or ".." in relative.parts or not any(map(path.is_relative_to, folders)):
        raise ValueError("weights must lie inside the model's folder")
    return path


def _read(path: Path, offset: int, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            data = file.read(size)
    except OSError as error:
        raise ModelError(f"cannot read the weights in {path}: {error.strerror}") from error
    require(len(data) == size, f"{path} has been cut off since the model was loaded")
    return data
