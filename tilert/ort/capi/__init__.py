"""The modules of `onnxruntime.capi`, from which programs import names directly."""

from types import ModuleType

from tilert.ort.capi import _pybind_state as _pybind_state
from tilert.ort.capi import onnxruntime_inference_collection as onnxruntime_inference_collection
from tilert.ort.capi import onnxruntime_pybind11_state as onnxruntime_pybind11_state
from tilert.ort.real_package import real_submodule


def __getattr__(name: str) -> ModuleType:
    return real_submodule(f"onnxruntime.capi.{name}")
