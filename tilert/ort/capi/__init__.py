"""The modules of `onnxruntime.capi`, from which programs import names directly."""

from tilert.ort.capi import _pybind_state as _pybind_state
from tilert.ort.capi import onnxruntime_inference_collection as onnxruntime_inference_collection
from tilert.ort.capi import onnxruntime_pybind11_state as onnxruntime_pybind11_state
