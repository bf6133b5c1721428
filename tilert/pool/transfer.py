"""Lays a run out in memory that workers share, and copies the inputs in and the outputs out."""

import mmap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilert.region import Array
from tilert.runtime.context import RunContext
from tilert.runtime.memory import Extent, MemoryBlock, allocate
from tilert.runtime.ports import ByteRange, Inputs, Into, Location, check_room, copy_in, copy_out
from tilert.runtime.program import Program
from tilert.runtime.user_files import Shared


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
        """`reserve` gives the block that the pool keeps, with at least so many bytes."""
        plan, specs, layout = program.plan, program.port_specs, program.memory_map(locations)
        self._specs, self._first_output = specs, len(plan.inputs)
        memory = reserve(layout.memory_bytes)
        disk = context.spill_file_for(program, layout) if layout.disk_bytes else memory

        def extent(part: ByteRange) -> Extent:
            return Extent((disk if part.on_disk else memory).name, part.start, part.stop)

        ports = {port: extent(part) for port, part in layout.copies.items()}
        self._copies = program.port_copies(layout, memory.data, disk.data)
        """The tensors that stand in for copied ports, beside the arena or in the spill file."""
        self.blocks: dict[str, Shared] = {memory.name: memory, disk.name: disk}
        """All that workers must map, by name. Only the first, the pool's block, outlasts a run."""
        for port, (_, file) in enumerate(locations):
            if file:
                self.blocks[file.name] = file
                ports[port] = Extent(file.name, file.start, file.nbytes)
        self._results: dict[int, tuple[MemoryBlock, int]] = {}
        """The block and the first byte of each new output that is too large to be held twice."""
        if large := [port for port in range(len(specs)) if port not in ports]:
            names = [*plan.inputs, *plan.outputs]
            for port in large:
                check_room(names[port], specs[port])
            block, extents = allocate([specs[x].nbytes for x in large], mmap.ALLOCATIONGRANULARITY)
            self.blocks[block.name] = block
            for port, place in zip(large, extents, strict=True):
                self._results[port], ports[port] = (block, place.start), place
        self.extents = [extent(layout.done), extent(layout.arena), extent(layout.spill)]
        self.extents += [ports[port] for port in range(len(specs))]
        self.done: Array = memory.data[: layout.done.stop]
        """The tiles' done bytes."""

    def copy_in(self, inputs: Inputs) -> None:
        """Fills the copies of those inputs that workers cannot read where they lie."""
        for port, value in enumerate(inputs):
            if port in self._copies:
                copy_in(value, self._copies[port])

    def copy_out(self, into: Into) -> list[Any]:
        """Returns a new array for each output, or else what `into` has for it, filled."""
        outputs = []
        for port in range(self._first_output, len(self._specs)):
            output = into[port - self._first_output] if into else None
            if port in self._copies:
                output = copy_out(self._copies[port], output)
            elif port in self._results:
                block, start = self._results[port]
                output = block.take(start, self._specs[port])
            outputs.append(output)
        return outputs

    def release(self) -> None:
        """Drops the memory now, since an exception's traceback may keep this object alive."""
        self.blocks, self._copies, self._results, self.done = {}, {}, {}, np.empty(0, np.uint8)
