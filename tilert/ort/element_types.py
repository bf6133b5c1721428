"""The three ways in which ONNX Runtime names a type: NumPy's, ONNX's number, and "tensor(...)".

`onnx` is imported on first use, since that takes long.
"""

from functools import cache
from typing import Any

import numpy as np

from tilert.ort.exceptions import runtime_error


def dtype_of(element_type: Any) -> np.dtype[Any]:
    """The type of numbers that a NumPy type, or a number of `onnx.TensorProto`, stands for."""
    try:
        dtype = _numbered(element_type) if isinstance(element_type, int) else np.dtype(element_type)
        if element_type is not None and dtype.kind not in "OSTU":
            code_of(dtype)
            return dtype
    except (KeyError, TypeError, ValueError):
        pass
    message = f"{element_type!r} is not a type of numbers, such as np.float32 or TensorProto.FLOAT"
    raise runtime_error(message)


@cache
def code_of(dtype: np.dtype[Any]) -> int:
    from onnx import helper

    return int(helper.np_dtype_to_tensor_dtype(dtype))


@cache
def tensor_type(dtype: np.dtype[Any]) -> str:
    """Such as "tensor(float)"."""
    from onnx import TensorProto

    return f"tensor({TensorProto.DataType.Name(code_of(dtype)).lower()})"


@cache
def _numbered(code: int) -> np.dtype[Any]:
    from onnx import helper

    return np.dtype(helper.tensor_dtype_to_np_dtype(code))
