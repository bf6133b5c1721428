"""Gets a run's inputs to where its kernels read them, and its outputs to where the caller wants.

An array is used where it lies if the kernels can reach it. Any other is copied: beside the arena
while the memory limit allows, and through the spill file beyond that.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import IntEnum, auto
from typing import NamedTuple, TypeAlias

import numpy as np

from tilert.errors import MemoryLimitError
from tilert.host import available_memory
from tilert.ops.base import TensorSpec
from tilert.region import Array, round_up
from tilert.runtime.user_files import UserFile, file_behind
from tilert.scheduler.plan import ALIGNMENT, Plan, show_bytes
from tilert.storage.piecewise import Sink, Source

Input: TypeAlias = Array | Source
"""Of the plan's shape. Its type may differ, if its values convert."""
Output: TypeAlias = Array | Sink
Destination: TypeAlias = Callable[[TensorSpec], Output]
"""Called once an output's spec is known, before it is computed."""

LARGE_BYTES = 1 << 20
"""Below this, a copy is quicker than finding out whether it can be spared."""
HUGE_BYTES = 256 << 20


class Access(IntEnum):
    DIRECT = auto()  # the kernels can reach it
    COPIED = auto()
    EITHER = auto()  # copied if there is memory for that; else it is a file, or made to be shared


class ByteRange(NamedTuple):
    on_disk: bool
    start: int
    stop: int


class MemoryMap(NamedTuple):
    """A run's memory and its spill file. The done bytes and the arena come first in memory."""

    done: ByteRange
    arena: ByteRange
    spill: ByteRange
    ports: tuple[ByteRange | None, ...]
    """None where there is no copy."""
    memory_bytes: int
    disk_bytes: int


def map_memory(plan: Plan, kinds: Sequence[Access]) -> MemoryMap:
    ends = {False: 0, True: 0}

    def take(nbytes: int, *, on_disk: bool = False) -> ByteRange:
        start = ends[on_disk]
        ends[on_disk] += round_up(nbytes, ALIGNMENT)
        return ByteRange(on_disk, start, start + nbytes)

    fixed = take(plan.tiles), take(plan.arena_bytes), take(plan.spill_bytes, on_disk=True)
    sizes = [spec.nbytes for spec in (*plan.inputs.values(), *plan.outputs.values())]
    ports: list[ByteRange | None] = [None] * len(sizes)
    spare = plan.spare_bytes
    for port in sorted(range(len(sizes)), key=lambda n: (kinds[n] is Access.EITHER, sizes[n])):
        if kinds[port] is not Access.DIRECT and sizes[port] <= spare:
            if kinds[port] is Access.COPIED or sizes[port] < HUGE_BYTES:
                ports[port], spare = take(sizes[port]), spare - sizes[port]
        elif kinds[port] is Access.COPIED:
            ports[port] = take(sizes[port], on_disk=True)
    return MemoryMap(*fixed, tuple(ports), ends[False], ends[True])


def with_copies(plan: Plan, kinds: Sequence[Access]) -> Plan:
    """The plan, with its figures counting the copies that ports of these kinds take."""
    memory_map = map_memory(plan, kinds)
    copies = sum(x.stop - x.start for x in memory_map.ports if x and not x.on_disk)
    return replace(plan, peak_bytes=plan.peak_bytes + copies, disk_bytes=memory_map.disk_bytes)


def is_dense(value: Input | Output | None, spec: TensorSpec) -> bool:
    """Whether kernels in this process could use it as it is."""
    if not isinstance(value, np.ndarray) or value.dtype != spec.dtype:
        return False
    return value.flags.c_contiguous and value.flags.aligned


def shareable(
    value: Input | Output | None, spec: TensorSpec, *, writable: bool
) -> tuple[UserFile, int] | None:
    """A file through which workers can reach it, and where it starts there."""
    if spec.nbytes >= LARGE_BYTES and isinstance(value, np.ndarray) and is_dense(value, spec):
        return file_behind(value, writable=writable)
    return None


def copy_in(value: Input, target: Array) -> None:
    if isinstance(value, Source):
        value.read_into(target)
    elif value.dtype == target.dtype:
        target[...] = value
    else:
        with np.errstate(all="ignore"):
            np.copyto(target, value, casting="unsafe")


def copy_out(source: Array, output: Output | None) -> Output:
    if output is None:
        try:
            return source.copy()
        except MemoryError as error:
            raise MemoryLimitError(f"there is not enough memory for an output: {error}") from None
    if isinstance(output, Sink):
        output.write_from(source)
    else:
        np.copyto(output, source.reshape(output.shape), casting="unsafe")
    return output


def check_room(name: str, spec: TensorSpec) -> None:
    """Refuses an output that the machine could not hold."""
    if spec.nbytes >= HUGE_BYTES and spec.nbytes > (available := available_memory()):
        raise MemoryLimitError(
            f'output "{name}" takes {show_bytes(spec.nbytes)}, and {show_bytes(available)} of '
            "memory are free. Have it written to a file, with into= or -o."
        )
