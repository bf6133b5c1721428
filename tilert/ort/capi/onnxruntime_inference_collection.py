"""The classes that ONNX Runtime writes in Python."""

from tilert.ort.devices import OrtDevice
from tilert.ort.inference_session import InferenceSession
from tilert.ort.io_binding import IOBinding
from tilert.ort.values import OrtValue, copy_tensors

__all__ = ["IOBinding", "InferenceSession", "OrtDevice", "OrtValue", "Session", "copy_tensors"]

Session = InferenceSession
