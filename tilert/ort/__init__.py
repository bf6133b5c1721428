"""ONNX Runtime's Python interface for inference on the CPU: `import tilert.ort as onnxruntime`.

| modules | their job |
|---|---|
| `inference_session`, `io_binding`, `values`, `devices`, `options` | the public classes |
| `environment`, `exceptions`, `capi/` | the functions, errors and submodules beside them |
| `loading`, `saving`, `description`, `metadata` | reading, writing and describing a model |
| `runner`, `feeds`, `faults`, `profiling`, `background` | a run, on a `tilert.Session` |
| `installation`, `real_package`, `distribution` | answering `import onnxruntime` |
| `__main__`, `child_path/` | doing that for a whole program and its child processes |

Programs import ONNX Runtime whether or not they use it, so this package needs only NumPy until the
first session is made.
"""

from types import ModuleType

from tilert.ort import capi as capi
from tilert.ort.devices import OrtAllocatorType, OrtArenaCfg, OrtDevice, OrtMemoryInfo, OrtMemType
from tilert.ort.environment import (
    VERSION,
    create_and_register_allocator,
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_version_string,
    has_collective_ops,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
from tilert.ort.inference_session import InferenceSession
from tilert.ort.installation import install
from tilert.ort.io_binding import IOBinding, SessionIOBinding
from tilert.ort.metadata import ModelMetadata, NodeArg
from tilert.ort.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from tilert.ort.real_package import real_submodule
from tilert.ort.values import OrtValue, copy_tensors

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "RunOptions",
    "SessionIOBinding",
    "SessionOptions",
    "copy_tensors",
    "create_and_register_allocator",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "has_collective_ops",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]

__version__ = VERSION

# A pickle names a class by its module, and only this one is sure to stay.
for _public in map(globals().get, __all__):
    if isinstance(_public, type):
        _public.__module__ = __name__


def __getattr__(name: str) -> ModuleType:
    """Serves `from onnxruntime import quantization`, which Python looks for under this name."""
    return real_submodule(f"onnxruntime.{name}")
