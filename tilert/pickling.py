"""The stable form in which Sessions, loaded models and custom operators are pickled.

Users store pickles, so these must outlive the package's layout. Each such object, and each of its
parts, is pickled as the call `tilert.pickling.restore(2, kind, fields, keywords)`. The fields hold
only builtins, NumPy's arrays and dtypes, paths, and further objects of these kinds:

| kind | fields |
|---|---|
| "session" | the model; its keywords are the settings of `tilert.Session` |
| "onnx" | the file's bytes, its path, options, the fingerprints of its external weights |
| "tflite" | the file's bytes, options |
| "graph" | input ports, output ports, calls, the tensors that a run may ask for, options |
| "port" | name, shape, dtype, scale, zero point, the shape that `any_size` dropped, any aliases |
| "call" | the node's name, its operator's name, arguments (tensors' names or arrays), settings |
| "options" | `any_size`, `custom_ops`, whether dummy nodes replace unknown operators |
| "custom_op" | the function, halo, the shape function, dtype |
| "function" | the user's function as cloudpickle's bytes, its name |

Never move or rename `restore`. To change the fields, raise VERSION and keep reading the earlier
versions. Version 1 had no stable form: `old_paths.py` serves the private names that it holds.
"""

from pkgutil import resolve_name
from typing import Any

from tilert.errors import ModelError

VERSION = 2

_MAKERS = {
    "session": "tilert.session:Session",
    "onnx": "tilert.formats.onnx.model:OnnxModel.from_bytes",
    "tflite": "tilert.formats.tflite.model:TfliteModel",
    "graph": "tilert.builder.recording:Recording",
    "port": "tilert.model.base:Port",
    "call": "tilert.builder.recording:restore_call",
    "options": "tilert.model.base:Options",
    "custom_op": "tilert.builder.custom:CustomOperator",
    "function": "tilert.ops.custom:PicklableFunction",
}
"""For each kind, what is called with its fields. If a constructor's parameters change, put a
function here that still takes the fields above."""


def reduced(kind: str, /, *fields: Any, **keywords: Any) -> tuple[Any, ...]:
    """What `__reduce__` returns for an object of this kind."""
    return restore, (VERSION, kind, fields, keywords)


def restore(version: int, *contents: Any) -> Any:
    """Remakes a pickled object. What `contents` holds depends on the version."""
    if version != VERSION:
        raise ModelError(
            f"this pickle has format version {version}, but this release of tilert reads only "
            f"up to version {VERSION}. Upgrade tilert, or make the Session from its model again."
        )
    kind, fields, keywords = contents
    return resolve_name(_MAKERS[kind])(*fields, **keywords)
