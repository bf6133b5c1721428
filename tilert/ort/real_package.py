"""Finds the real ONNX Runtime, whose tools stay importable after `install`.

Libraries such as optimum import `onnxruntime.quantization` or `onnxruntime.transformers` even for
inference. Those are Python code that edits models, and tilert has no counterpart of them.
"""

import sys
from functools import cache
from importlib import import_module
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType

NAME = "onnxruntime"
CHILD_PATH = str(Path(__file__).with_name("child_path"))
"""A folder with a module `onnxruntime` that calls `install`, for the path of child processes."""
NATIVE = "onnxruntime_pybind11_state"

displaced: dict[str, ModuleType] = {}
"""The real package's modules that had been imported before `install`, by name."""


def is_replaced() -> bool:
    """Whether `import onnxruntime` gives `tilert.ort`."""
    return sys.modules.get(NAME) is sys.modules["tilert.ort"]


def folders() -> list[str]:
    """Where the real package's submodules lie. It is empty if that is not installed."""
    if NAME in displaced:
        return list(getattr(displaced[NAME], "__path__", ()))
    spec = PathFinder.find_spec(NAME, [entry for entry in sys.path if entry != CHILD_PATH])
    return list(spec.submodule_search_locations or ()) if spec else []


def find_submodule(name: str) -> ModuleSpec | None:
    """Finds a module of the real package, by its full name."""
    _, *packages, _ = name.split(".")
    return PathFinder.find_spec(name, [str(Path(folder, *packages)) for folder in folders()])


def real_submodule(name: str) -> ModuleType:
    """Imports a module of the real package that is asked for as an attribute of its parent."""
    parent, _, last = name.rpartition(".")
    if is_replaced() and not last.startswith("_") and find_submodule(name):
        return import_module(name)
    raise AttributeError(f"tilert's {parent} has no attribute {last!r}")


def native_member(name: str) -> object:
    """A function that the real package's tools take from its library, such as a quantiser."""
    module = _native_module() if is_replaced() and not name.startswith("_") else None
    member = getattr(module, name, None)
    if callable(member) and not isinstance(member, type):
        return member
    raise AttributeError(f"tilert's {NAME}.capi has no attribute {name!r}")


@cache
def _native_module() -> ModuleType | None:
    """The real package's library. It is loaded under a name that no import leads to."""
    name = f"{NAME}.capi.{NATIVE}"
    if module := displaced.get(name):
        return module
    if not (found := find_submodule(name)) or not found.origin:
        return None
    loader = ExtensionFileLoader(f"real_{name}", found.origin)
    module = module_from_spec(ModuleSpec(loader.name, loader, origin=found.origin))
    loader.exec_module(module)
    return module
