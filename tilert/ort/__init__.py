"""ONNX Runtime's Python interface for inference on the CPU: `import tilert.ort as onnxruntime`.

Thread counts become workers. Options that only tune ONNX Runtime are accepted and do nothing;
those that would change a result raise UnsupportedError.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NoReturn

import onnx

from tilert.errors import InputError, UnsupportedError
from tilert.formats import load
from tilert.formats.onnx.model import OnnxModel
from tilert.model.arguments import listed_names
from tilert.model.base import Port
from tilert.region import Array
from tilert.session import Session

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]

__version__ = "1.22.0"
"""The release of ONNX Runtime whose interface this follows. Programs compare against it."""

_CPU = "CPUExecutionProvider"


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass
class _Logged:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def _add_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def _get_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"there is no configuration entry {key!r}")
        return self._entries[key]


@dataclass
class SessionOptions(_Logged):
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    add_session_config_entry = _Logged._add_entry
    get_session_config_entry = _Logged._get_entry

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Does nothing: every plan is made for the sizes that a run is given."""

    add_free_dimension_override_by_denotation = add_free_dimension_override_by_name

    def add_initializer(self, *_: Any) -> NoReturn:
        raise UnsupportedError("tilert takes weights only from the model: put them in its file")

    add_external_initializers = add_initializer

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise UnsupportedError(f"tilert cannot load {path}: use tilert.Session with custom_ops=")


@dataclass
class RunOptions(_Logged):
    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    add_run_config_entry = _Logged._add_entry
    get_run_config_entry = _Logged._get_entry


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]
    """A free size is its name in the model, or None if it has none."""


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **_: Any,
    ) -> None:
        self._options = options = sess_options or SessionOptions()
        _warn_unless_cpu(providers)
        model = load(path_or_bytes)
        self._proto = model.proto if isinstance(model, OnnxModel) else onnx.ModelProto()
        threads = options.intra_op_num_threads
        self._session = Session(model, workers=threads if threads > 0 else None)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Array]:
        if run_options and run_options.terminate:
            raise InputError("the run was not started, since run_options.terminate is set")
        names = listed_names(output_names) if output_names else None
        outputs = self._session.run(input_feed, outputs=names)
        return [outputs[name] for name in names or outputs]

    def get_inputs(self) -> list[NodeArg]:
        return _node_args(self._session.inputs, self._proto.graph.input)

    def get_outputs(self) -> list[NodeArg]:
        ports, infos = self._session.outputs, self._proto.graph.output
        if infos:  # A Session renames an output that is listed again. ONNX Runtime does not.
            ports = tuple(replace(x, name=info.name) for x, info in zip(ports, infos, strict=True))
        return _node_args(ports, infos)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """None are: a weight is a constant, even if the model also lists it as an input."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        proto = self._proto
        return ModelMetadata(
            proto.producer_name,
            proto.graph.name,
            proto.graph.doc_string,
            proto.domain,
            proto.doc_string,
            proto.model_version,
            {entry.key: entry.value for entry in proto.metadata_props},
        )

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [_CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {_CPU: {}}

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Any] | None = None
    ) -> None:
        _warn_unless_cpu(providers)

    def enable_fallback(self) -> None:
        """Does nothing, since there is one provider."""

    disable_fallback = enable_fallback

    def end_profiling(self) -> str:
        """The name of no file. `tilert.Session.profile` gives a profile."""
        return ""


def get_available_providers() -> list[str]:
    return [_CPU]


get_all_providers = get_available_providers


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return __version__


def _no_effect(*_: Any, **__: Any) -> None:
    """tilert keeps no log, sends no telemetry, draws no random numbers and loads no DLL."""


set_default_logger_severity = set_default_logger_verbosity = _no_effect
enable_telemetry_events = disable_telemetry_events = _no_effect
set_seed = preload_dlls = _no_effect


def _warn_unless_cpu(providers: Sequence[Any] | None) -> None:
    """A provider is a name, or a name with its options."""
    entries = [providers] if isinstance(providers, str) else providers or ()
    names = [entry if isinstance(entry, str) else entry[0] for entry in entries]
    if names and _CPU not in names:
        warnings.warn(f"tilert has no {' or '.join(names)}, and runs on the CPU", stacklevel=3)


def _node_args(ports: Sequence[Port], infos: Sequence[onnx.ValueInfoProto]) -> list[NodeArg]:
    symbols = {
        (info.name, axis): dim.dim_param or None
        for info in infos
        for axis, dim in enumerate(info.type.tensor_type.shape.dim)
    }

    def describe(port: Port) -> NodeArg:
        code = onnx.helper.np_dtype_to_tensor_dtype(port.dtype)
        sizes = enumerate(port.shape or ())
        shape = [symbols.get((port.name, axis)) if n is None else n for axis, n in sizes]
        return NodeArg(port.name, f"tensor({onnx.TensorProto.DataType.Name(code).lower()})", shape)

    return list(map(describe, ports))
