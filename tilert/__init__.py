"""Runs neural networks on the CPU, cut into tiles across worker processes.

Names load on first use, because every worker imports this package and needs almost none of it.
"""

import sys
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from tilert.errors import (
    InputError,
    MemoryLimitError,
    ModelError,
    RunTimeout,
    TilertError,
    UnsupportedError,
    WorkerError,
)
from tilert.garbage import rarely_collected
from tilert.old_paths import OldModuleFinder

if TYPE_CHECKING:
    from tilert import reference
    from tilert.builder.custom import custom_op
    from tilert.builder.graph import GraphBuilder as Graph
    from tilert.formats import load
    from tilert.prediction.function import predict
    from tilert.session import Session

__version__ = "0.1.0"

__all__ = [
    "Graph",
    "InputError",
    "MemoryLimitError",
    "ModelError",
    "RunTimeout",
    "Session",
    "TilertError",
    "UnsupportedError",
    "WorkerError",
    "custom_op",
    "load",
    "predict",
    "reference",
]

_HOMES = {
    "Graph": "tilert.builder.graph:GraphBuilder",
    "Session": "tilert.session:Session",
    "custom_op": "tilert.builder.custom:custom_op",
    "dask": "tilert.dask",
    "load": "tilert.formats:load",
    "onnx_backend": "tilert.onnx_backend",
    "ort": "tilert.ort",
    "predict": "tilert.prediction.function:predict",
    "reference": "tilert.reference",
}
"""Where each name that loads on first use is defined."""

sys.meta_path.append(OldModuleFinder())


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        with rarely_collected():
            return resolve_name(_HOMES[name])
    raise AttributeError(f"module 'tilert' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
