"""Lays a run out in memory that workers share, and copies the inputs in and the outputs out."""

import mmap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilert.pool.copier import Copier
from tilert.region import Array
from tilert.runtime.context import RunContext
from tilert.runtime.copies import copy_out, nested_view, new_output
from tilert.runtime.memory import MemoryBlock, allocate
from tilert.runtime.ports import Access, Inputs, Into, Location, check_room
from tilert.runtime.program import Program
from tilert.runtime.user_files import Shared
from tilert.scheduler.plan import FIRST_PORT


class Transfer:
    """The shared buffers of a run in workers.

    It keeps none of the caller's arrays, so it can serve one run after another.
    """

    def __init__(
        self,
        program: Program,
        locations: Sequence[Location],
        reserve: Callable[[int], MemoryBlock],
        context: RunContext,
    ) -> None:
        """`reserve` gives the block that the runner keeps, with at least so many bytes."""
        plan, specs, layout = program.plan, program.port_specs, program.memory_map(locations)
        self._plan, self._first_output = plan, len(plan.inputs)
        self._streaming = program.executable.streaming_copy
        memory = reserve(layout.memory_bytes)
        disk = context.spill_file_for(program, layout) if layout.disk_bytes else memory
        self._copies = program.port_copies(layout, memory.data, disk.data)
        """The tensors that stand in for copied ports, beside the arena or in the spill file."""
        self.blocks: dict[str, Shared] = {memory.name: memory, disk.name: disk}
        """All that workers must map, by name. Only the first, the kept block, outlasts a run."""
        names, starts = [memory.name] * len(specs), [0] * len(specs)
        for port, start in layout.in_memory.items():
            starts[port] = start
        for port, start in layout.on_disk.items():
            names[port], starts[port] = disk.name, start
        large = []
        for port, (access, file) in enumerate(locations):
            if file:
                self.blocks[file.name] = file
                names[port], starts[port] = file.name, file.start
            elif access is Access.COPIED_IF_ROOM and port not in self._copies:
                check_room([*plan.inputs, *plan.outputs][port], specs[port])
                large.append(port)
        self._results: dict[int, tuple[MemoryBlock, int]] = {}
        """The block and the first byte of each new output that is too large to be held twice."""
        if large:
            block, extents = allocate([specs[x].nbytes for x in large], mmap.ALLOCATIONGRANULARITY)
            self.blocks[block.name] = block
            for port, (name, start, _) in zip(large, extents, strict=True):
                self._results[port], names[port], starts[port] = (block, start), name, start
        self.names = [memory.name, memory.name, disk.name, *names]
        self.starts = [0, layout.arena_start, 0, *starts]
        """The block and first byte of the done bytes, the arena, the spilled tensors, each port."""
        self.done: Array = memory.data[: plan.tiles]
        """The tiles' done bytes."""

    def copy_in(self, inputs: Inputs, into: Into, copier: Copier, cores: int) -> None:
        """Fills the copies of those inputs that workers cannot read where they lie."""
        copies = self._copies
        pairs = [(value, copies[port]) for port, value in enumerate(inputs) if port in copies]
        for port, place in self._plan.nested:
            pairs.append((inputs[port], nested_view(place, self._buffer(place.buffer, into))))
        copier.copy(pairs, cores, self._streaming)

    def copy_out(self, into: Into, copier: Copier, cores: int) -> list[Any]:
        """Returns a new array for each output, or else what `into` has for it, filled."""
        outputs, pairs = list[Any](into or [None] * len(self._plan.outputs)), []
        for number, (name, spec) in enumerate(self._plan.outputs.items()):
            if (copy := self._copies.get(port := self._first_output + number)) is None:
                if port in self._results:
                    block, start = self._results[port]
                    outputs[number] = block.take(start, spec)
            elif outputs[number] is None:
                outputs[number] = new_output(name, spec)
                pairs.append((copy, outputs[number]))
            else:
                copy_out(copy, outputs[number])
        copier.copy(pairs, cores)
        return outputs

    def release(self) -> None:
        """Drops the memory now, since an exception's traceback may keep this object alive."""
        self.blocks, self._copies, self._results, self.done = {}, {}, {}, np.empty(0, np.uint8)

    def _buffer(self, buffer: Any, into: Into) -> Any:
        """The memory in which workers write an output, as this process sees it."""
        if (port := buffer - FIRST_PORT) in self._results:
            block, start = self._results[port]
            return block.data[start:]
        return self._copies[port] if port in self._copies else into[port - self._first_output]
