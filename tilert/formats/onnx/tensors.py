"""ONNX's types, tensors and attributes, as tilert's."""

from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from tilert.dtypes import DType, kind
from tilert.errors import ModelError, UnsupportedError
from tilert.graph.constant import Constant, weight
from tilert.ops.base import TensorSpec
from tilert.region import Array


def dtype_of(code: int) -> DType:
    """From a TensorProto.DataType."""
    try:
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ModelError(f"{code} is not an element type") from None
    if kind(dtype) == "?":
        raise UnsupportedError(f"tensors of type {dtype}")
    return dtype


def constant_of(tensor: onnx.TensorProto) -> Constant:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise UnsupportedError("weights in external files")
    spec = TensorSpec(tuple(tensor.dims), dtype_of(tensor.data_type))
    return weight(spec, partial(_array_of, tensor))


def attribute_of(attribute: AttributeProto) -> Any:
    """Text becomes str, a list a tuple, and a tensor a Constant."""
    value = helper.get_attribute_value(attribute)
    return tuple(map(_plain, value)) if isinstance(value, list) else _plain(value)


def _plain(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return constant_of(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _array_of(tensor: onnx.TensorProto) -> Array:
    try:
        return numpy_helper.to_array(tensor)
    except ValueError as error:
        raise ModelError(f'the data of "{tensor.name}" do not match its shape: {error}') from None
