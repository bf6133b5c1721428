"""ONNX Runtime's second name for `onnxruntime_pybind11_state`."""

from tilert.ort.capi.onnxruntime_pybind11_state import *  # noqa: F403
from tilert.ort.real_package import native_member

__getattr__ = native_member
