"""Where a tensor lies, which is always the CPU's memory, and the records that describe it."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from tilert.errors import UnsupportedError
from tilert.ort.exceptions import also


def require_cpu(device_type: str) -> None:
    """Another device is refused, since its addresses would be read as the CPU's."""
    if str(device_type).lower() != "cpu":
        message = f'tilert has no device {device_type!r}: keep the tensor on "cpu"'
        raise also(RuntimeError, UnsupportedError(message))


@dataclass(frozen=True)
class OrtDevice:
    """The CPU. Its kind, its memory's kind and its vendor all have the number 0."""

    _id: int = 0

    @staticmethod
    def make(ort_device_name: str, device_id: int = 0, vendor_id: int = -1) -> "OrtDevice":
        require_cpu(ort_device_name)
        return OrtDevice(device_id)

    def device_id(self) -> int:
        return self._id

    @staticmethod
    def cpu() -> int:
        return 0

    device_type = device_mem_type = device_vendor_id = default_memory = cpu


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


@dataclass(frozen=True)
class OrtMemoryInfo:
    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType

    def __post_init__(self) -> None:
        require_cpu(self.name)


class OrtArenaCfg:
    """The settings of ONNX Runtime's allocator. They have no effect: a plan lays out its memory."""

    def __init__(self, *settings: Any) -> None:
        self.settings = settings
