"""ONNX Runtime's functions that concern the whole process: providers, the seed, logs."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from operator import index
from typing import Any

import tilert

VERSION = "1.22.0"
"""The release of ONNX Runtime whose interface this follows. Programs compare against it."""

CPU = "CPUExecutionProvider"


@dataclass
class Defaults:
    """What the process has set for the sessions that it makes from now on."""

    seed: int | None = None
    threads: int = 0
    """The thread count of a session whose `use_per_session_threads` is off. 0 means all cores."""


DEFAULTS = Defaults()


def set_seed(seed: int) -> None:
    """Seeds the random operators of the sessions that are made afterwards."""
    DEFAULTS.seed = index(seed) % 2**64  # ONNX Runtime takes a signed number.


def set_global_thread_pool_sizes(
    intra_op_num_threads: int = 0, inter_op_num_threads: int = 0
) -> None:
    DEFAULTS.threads = index(intra_op_num_threads)


def get_available_providers() -> list[str]:
    return [CPU]


get_all_providers = get_available_providers


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    return f"tilert {tilert.__version__}, with the interface of ONNX Runtime {VERSION}"


def has_collective_ops() -> bool:
    return False


def _no_effect(*_: Any, **__: Any) -> None:
    """tilert keeps no log, sends no telemetry, loads no DLL, and plans its own memory."""


set_default_logger_severity = set_default_logger_verbosity = _no_effect
enable_telemetry_events = disable_telemetry_events = _no_effect
preload_dlls = create_and_register_allocator = _no_effect


def warn_unless_cpu(providers: Sequence[Any] | None) -> None:
    """Warns the caller's caller. A provider is a name, or a name with its options."""
    entries = [providers] if isinstance(providers, str) else providers or ()
    names = [entry if isinstance(entry, str) else entry[0] for entry in entries]
    if names and CPU not in names:
        warnings.warn(f"tilert has no {' or '.join(names)}, and runs on the CPU", stacklevel=3)
