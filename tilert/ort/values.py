"""`OrtValue`, a tensor that may share its memory with an array of the caller's."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from tilert.ort.devices import OrtMemoryInfo, require_cpu
from tilert.ort.element_types import code_of, dtype_of, tensor_type
from tilert.ort.exceptions import runtime_error
from tilert.region import Array


class OrtValue:
    """A dense tensor in the CPU's memory. The class methods make one."""

    def __init__(self, array: "Array | OrtValue | None") -> None:
        """None stands for a bound output that no run has computed yet."""
        self._array: Array | None = array._array if isinstance(array, OrtValue) else array

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        """Shares the array's memory, unless it is not contiguous."""
        require_cpu(device_type)
        array = np.asarray(require_array(numpy_obj), order="C")
        dtype_of(array.dtype)
        return cls(array)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> Self:
        """Takes the array's bits as another type of the same width, such as bfloat16."""
        dtype, array = dtype_of(onnx_element_type), cls.ortvalue_from_numpy(data).numpy()
        if dtype.itemsize != array.itemsize:
            raise runtime_error(
                f"{array.dtype} cannot be taken as {dtype}, which has another width"
            )
        return cls(array.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> Self:
        require_cpu(device_type)
        return cls(np.zeros(shape, dtype_of(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any) -> Self:
        """Shares the memory of another library's tensor, such as PyTorch's."""
        array = np.from_dlpack(data if hasattr(data, "__dlpack__") else _Capsule(data))
        if not array.flags.c_contiguous:
            raise runtime_error("an OrtValue cannot share a tensor that is not contiguous: copy it")
        return cls(array)

    def numpy(self) -> Array:
        """The tensor itself, and not a copy."""
        if self._array is None:
            raise runtime_error("this output has no value yet: call run_with_iobinding first")
        return self._array

    def update_inplace(self, data: "Array | OrtValue") -> None:
        """Overwrites the cells, in row-major order. The address stays the same."""
        old, new = self.numpy(), require_array(data)
        if new.size != old.size or new.dtype != old.dtype:
            raise runtime_error(
                f"an OrtValue of {old.dtype} {old.shape} cannot take {new.dtype} {new.shape}: "
                "the type and the number of cells must be the same"
            )
        old[...] = new.reshape(old.shape)

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        return tensor_type(self.numpy().dtype)

    def element_type(self) -> int:
        return code_of(self.numpy().dtype)

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._array is not None

    is_tensor = has_value

    def is_sparse_tensor(self) -> bool:
        return False

    is_tensor_sequence = is_sparse_tensor

    def to_dlpack(self) -> Any:
        return self.numpy().__dlpack__()

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is None:  # NumPy 1 refuses None, and never passes anything else.
            return np.asarray(self.numpy(), dtype)
        return np.array(self.numpy(), dtype, copy=copy)

    @property
    def _ortvalue(self) -> Self:
        """ONNX Runtime's class wraps a native one, which programs reach for to get `to_dlpack`."""
        return self

    def _get_c_value(self) -> Self:
        return self


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    if len(src) != len(dst):
        raise runtime_error(f"there are {len(src)} tensors to copy, but {len(dst)} to copy them to")
    for source, destination in zip(src, dst, strict=True):
        destination.update_inplace(source)


def require_array(value: object) -> Array:
    """The array that `value` is or holds."""
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, OrtValue):
        return value.numpy()
    raise runtime_error(f"a NumPy array or an OrtValue is needed here, not {type(value).__name__}")


class _Capsule:
    """Offers a bare DLPack capsule to NumPy, which takes only an object that exports one."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule
