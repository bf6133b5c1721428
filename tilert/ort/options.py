"""`SessionOptions` and `RunOptions`. Those that only tune ONNX Runtime are kept, and do nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NoReturn

from tilert.errors import InputError, UnsupportedError
from tilert.ort.environment import warn_unless_cpu
from tilert.ort.exceptions import Fail, InvalidArgument, also, runtime_error
from tilert.ort.values import OrtValue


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
class _BaseOptions:
    """What both kinds of options have: settings for the log, and configuration entries."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def _add_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def _get_entry(self, key: str) -> str:
        if key not in self._entries:
            raise runtime_error(f"there is no configuration entry {key!r}")
        return self._entries[key]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of an earlier release lacks the later fields, which get their defaults."""
        vars(self).update(vars(type(self)()) | state)


@dataclass
class SessionOptions(_BaseOptions):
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
    _weights: dict[str, OrtValue] = field(default_factory=dict, repr=False)
    """Values that replace the model's initializers of these names."""
    _named_sizes: dict[str, int] = field(default_factory=dict, repr=False)
    _denoted_sizes: dict[str, int] = field(default_factory=dict, repr=False)
    _providers: list[str] = field(default_factory=list, repr=False)

    add_session_config_entry = _BaseOptions._add_entry
    get_session_config_entry = _BaseOptions._get_entry

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """The session reports this size in its shapes. A run may still have any other."""
        self._named_sizes[name] = size

    def add_free_dimension_override_by_denotation(self, name: str, size: int) -> None:
        self._denoted_sizes[name.lower()] = size

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Replaces a weight of the model. The value is read when a session is made."""
        if not isinstance(value, OrtValue):
            message = f"weights must be given as an OrtValue, not as {type(value).__name__}"
            raise also(TypeError, UnsupportedError(message))
        self._weights[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        if len(names) != len(values):
            message = f"there are {len(names)} names of weights, but {len(values)} values"
            raise also(InvalidArgument, InputError(message))
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def add_external_initializers_from_files_in_memory(self, *_: Any) -> NoReturn:
        raise UnsupportedError(
            "tilert reads files of weights only from disk: load the model by its path, "
            "or give each weight to add_external_initializers"
        )

    def add_provider(self, provider_name: str, provider_options: Any = None) -> None:
        self._providers.append(provider_name)
        warn_unless_cpu(self._providers)

    def has_providers(self) -> bool:
        return bool(self._providers)

    def register_custom_ops_library(self, path: str) -> NoReturn:
        message = f"tilert cannot load {path}: give the session its operators as custom_ops="
        raise also(Fail, UnsupportedError(message))


@dataclass
class RunOptions(_BaseOptions):
    terminate: bool = False
    """Setting it, from any thread, ends the runs that were given these options."""
    only_execute_path_to_fetches: bool = False

    add_run_config_entry = _BaseOptions._add_entry
    get_run_config_entry = _BaseOptions._get_entry


def own_options(given: Any) -> SessionOptions:
    """The options that a program has passed, which may be None or the real ONNX Runtime's."""
    if isinstance(given, SessionOptions):
        return given
    options = SessionOptions()
    for name, default in vars(options).items():
        if not name.startswith("_"):
            setattr(options, name, getattr(given, name, default))
    return options
