"""Decides where a run's inputs and outputs lie, and which of them must be copied.

A port is an input or an output of a plan. Ports are numbered from 0, the inputs first. An array is
used where it lies if the kernels can reach it. Any other is copied: beside the arena while the
memory limit allows, and through the spill file beyond that. `Session.plan` and both ways of running
go through `locate` and `map_memory`, so a plan's figures are those of the run.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import IntEnum, auto
from itertools import zip_longest
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np

from tilert.errors import MemoryLimitError
from tilert.host import available_memory
from tilert.ops.base import TensorSpec
from tilert.region import Array, Shape, round_up
from tilert.runtime.user_files import UserFile, file_behind
from tilert.scheduler.plan import ALIGNMENT, Plan, show_bytes
from tilert.storage.piecewise import Sink, Source

Input: TypeAlias = Array | Source
"""An input's value. It has the plan's shape, but may have any type that converts to the plan's."""
Output: TypeAlias = Array | Sink
"""What an output is written to."""
Inputs: TypeAlias = Sequence[Input]
Into: TypeAlias = Sequence[Output | None]
"""Where each output of a plan goes. None asks for a new array, and an empty sequence for all."""
Destination: TypeAlias = Callable[[TensorSpec], Output]
"""A function that gives an output's place. It is called once the output's shape and type are known,
and before the output is computed."""

LARGE_BYTES = 1 << 20
"""The size from which workers map a port's file. A smaller port is quicker to copy than it is to
find out whether it has a file."""
HUGE_BYTES = 256 << 20
"""The size from which memory is spent with care: a run's memory is not kept for the next run, and
an output is checked against the free memory and is not held twice."""


class Access(IntEnum):
    """How kernels reach a port."""

    DIRECT = auto()
    """They use it where it lies."""
    COPIED = auto()
    """They use a copy, which is in memory if the limit allows, and otherwise on disk."""
    COPIED_IF_ROOM = auto()
    """They use a copy in memory if the limit allows and the port is below HUGE_BYTES. Otherwise a
    new output gets a shared block of its own, and an input known only by its shape counts as a
    file."""
    NESTED = auto()
    """They use a copy of the input that lies inside an output. See `Plan.nested`."""


class Location(NamedTuple):
    """What `locate` decides for one port."""

    access: Access
    file: UserFile | None = None
    """The caller's file that workers map in order to reach the port directly, if there is one."""


# A run uses these for nearly every port. Making them anew would slow a small model's call.
_DIRECT, _COPIED, _COPIED_IF_ROOM, _NESTED = map(Location, Access)


class FutureSlot(NamedTuple):
    """Stands for an output's place in a file that does not exist yet, and that a run would make."""

    is_mapped: bool
    """Whether the place will be a dense mapping of the file, with cells of the output's type."""
    chunks: Shape | None = None
    """The chunks of the array that it will be, if it can be written a chunk at a time."""


PortValue: TypeAlias = Input | Output | FutureSlot | None
"""What is known of a port when it is located. None is a new output, or an input not yet given."""


class MemoryMap(NamedTuple):
    """Where everything lies in a run's memory and in its spill file.

    Memory starts with the tiles' done bytes and the arena, and the file with the tensors that the
    plan spills. The copies of ports follow in each.
    """

    arena_start: int
    in_memory: dict[int, int]
    on_disk: dict[int, int]
    """The first byte of the copy of each port that has one there, by the port's number."""
    memory_bytes: int
    disk_bytes: int


def grown(held: int, needed: int) -> int:
    """The bytes to replace a run's memory with. They double, so that growing shapes seldom do so.

    Pages that no run touches take no memory.
    """
    return max(needed, min(2 * held, HUGE_BYTES // 2))


def runs_in_workers(plan: Plan) -> bool:
    """Whether worker processes run the plan. One that has no tiles never needs them."""
    return bool(plan.workers and plan.stages)


def port_specs(plan: Plan) -> tuple[TensorSpec, ...]:
    """The shape and type of each port, by number."""
    return (*plan.inputs.values(), *plan.outputs.values())


def locate(value: PortValue, spec: TensorSpec, in_workers: bool, is_output: bool) -> Location:
    """Decides whether kernels use one port where it lies, or through a copy.

    | value                                         | in the calling thread | in workers     |
    |-----------------------------------------------|-----------------------|----------------|
    | None: a new output, or an input's shape alone | DIRECT                | COPIED_IF_ROOM |
    | a dense memmap of LARGE_BYTES or more         | DIRECT                | DIRECT         |
    | any other dense array                         | DIRECT                | COPIED         |
    | a strided or converted array, Source or Sink  | COPIED                | COPIED         |

    A FutureSlot counts as a dense memmap if it will be mapped, and otherwise as a Sink.
    """
    if value is None:
        return _COPIED_IF_ROOM if in_workers else _DIRECT
    if in_workers and (
        (type(value) is np.ndarray and value.base is None) or spec.nbytes < LARGE_BYTES
    ):
        return _COPIED
    if not isinstance(value, np.ndarray):
        return _DIRECT if isinstance(value, FutureSlot) and value.is_mapped else _COPIED
    if value.dtype != spec.dtype or not (value.flags.c_contiguous and value.flags.aligned):
        return _COPIED
    if not in_workers:
        return _DIRECT
    file = file_behind(value, writable=is_output)
    return Location(Access.DIRECT, file) if file else _COPIED


def locate_ports(plan: Plan, values: Sequence[PortValue], in_workers: bool) -> list[Location]:
    """Calls `locate` for every port. Ports beyond the end of `values` count as None."""
    ports, inputs = enumerate(zip_longest(values, port_specs(plan))), len(plan.inputs)
    found = [locate(value, spec, in_workers, port >= inputs) for port, (value, spec) in ports]
    for port, _ in plan.nested:
        found[port] = _NESTED
    return found


def map_memory(plan: Plan, accesses: Sequence[Access]) -> MemoryMap:
    """Lays out a run, given each port's Access. Smaller copies get the spare memory first."""
    arena_start = round_up(plan.tiles, ALIGNMENT)
    memory = arena_start + round_up(plan.arena_bytes, ALIGNMENT)
    disk, spare = round_up(plan.spill_bytes, ALIGNMENT), plan.spare_bytes
    sizes = [prod(shape) * dtype.itemsize for shape, dtype in port_specs(plan)]
    in_memory, on_disk, required, optional = {}, {}, Access.COPIED, Access.COPIED_IF_ROOM
    # The order of Access puts the copies that cannot be avoided first.
    for access, size, port in sorted(zip(accesses, sizes, range(len(sizes)), strict=True)):
        if size <= spare and (access is required or (access is optional and size < HUGE_BYTES)):
            in_memory[port], memory, spare = memory, memory + size + -size % ALIGNMENT, spare - size
        elif access is required:
            on_disk[port], disk = disk, disk + round_up(size, ALIGNMENT)
    return MemoryMap(arena_start, in_memory, on_disk, memory, disk)


def with_copies(plan: Plan, values: Sequence[PortValue]) -> Plan:
    """The plan, with its memory and disk figures counting the copies that these ports need."""
    locations, specs = locate_ports(plan, values, runs_in_workers(plan)), port_specs(plan)
    layout = map_memory(plan, [location.access for location in locations])
    copied = sum(specs[port].nbytes for port in layout.in_memory)
    return replace(plan, peak_bytes=plan.peak_bytes + copied, disk_bytes=layout.disk_bytes)


def check_room(name: str, spec: TensorSpec) -> None:
    """Raises MemoryLimitError for an output that is too large to be returned as an array."""
    if spec.nbytes >= HUGE_BYTES and spec.nbytes > (available := available_memory()):
        raise MemoryLimitError(
            f'output "{name}" takes {show_bytes(spec.nbytes)}, and {show_bytes(available)} of '
            "memory are free. Have it written to a file, with into= or -o."
        )
