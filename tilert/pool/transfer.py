"""The shared memory of a run in workers, and the copies into and out of it."""

import mmap
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tilert.region import Array
from tilert.runtime.context import RunContext
from tilert.runtime.memory import MemoryBlock
from tilert.runtime.ports import (
    Access,
    ByteRange,
    Input,
    Output,
    check_room,
    copy_in,
    copy_out,
    shareable,
)
from tilert.runtime.program import Extent, Program, pack, typed
from tilert.runtime.user_files import Shared, UserFile

Files: TypeAlias = dict[int, tuple[UserFile, int]]
"""For each port that workers can reach where it lies: its file, and where it starts there."""


def files_behind(program: Program, inputs: Sequence[Input], into: Sequence[Output | None]) -> Files:
    return {
        port: file
        for port, value in enumerate((*inputs, *into))
        if (file := shareable(value, program.port_specs[port], writable=port >= len(inputs)))
    }


class Transfer:
    """It keeps none of the caller's arrays, so it can serve one run after another."""

    def __init__(
        self,
        program: Program,
        files: Files,
        into: Sequence[Output | None],
        reserve: Callable[[int], MemoryBlock],
        context: RunContext,
    ) -> None:
        """`reserve` gives the pool's own block, of at least so many bytes."""
        plan, specs = program.plan, program.port_specs
        kinds = [Access.COPIED] * len(plan.inputs) + [
            Access.EITHER if x is None else Access.COPIED
            for x in into or [None] * len(plan.outputs)
        ]
        layout = program.memory_map(
            tuple(Access.DIRECT if port in files else kind for port, kind in enumerate(kinds))
        )
        self._specs, self._first_output = specs, len(plan.inputs)
        memory = reserve(layout.memory_bytes)
        disk = (
            MemoryBlock.on_disk(layout.disk_bytes, context.spill_folder())
            if layout.disk_bytes
            else memory
        )
        own = {memory.name: memory, disk.name: disk}

        def extent(stretch: ByteRange) -> Extent:
            return Extent((disk if stretch.on_disk else memory).name, stretch.start, stretch.stop)

        ports = {port: extent(stretch) for port, stretch in enumerate(layout.ports) if stretch}
        self._copies: dict[int, Array] = {
            port: typed(place.within(own), specs[port]) for port, place in ports.items()
        }
        """The ports that lie beside the arena or in the spill file."""
        self.blocks: dict[str, Shared] = {**own}
        """All but the first last for one run only."""
        for port, (file, start) in files.items():
            self.blocks[file.name] = file
            ports[port] = Extent(file.name, start, start + specs[port].nbytes)
        self._results: dict[int, tuple[MemoryBlock, int]] = {}
        """The outputs that are too large to be held twice, and where each starts in their block."""
        if large := [port for port in range(len(specs)) if port not in ports]:
            names = [*plan.inputs, *plan.outputs]
            for port in large:
                check_room(names[port], specs[port])
            bounds = pack([specs[port].nbytes for port in large], mmap.ALLOCATIONGRANULARITY)
            block = MemoryBlock.in_memory(bounds[-1][1])
            self.blocks[block.name] = block
            for port, (start, stop) in zip(large, bounds, strict=True):
                self._results[port], ports[port] = (block, start), Extent(block.name, start, stop)
        self.extents = [extent(layout.done), extent(layout.arena), extent(layout.spill)]
        self.extents += [ports[port] for port in range(len(specs))]
        self.done = self.extents[0].within(own)

    def copy_in(self, inputs: Sequence[Input]) -> None:
        for port, value in enumerate(inputs):
            if port in self._copies:
                copy_in(value, self._copies[port])

    def copy_out(self, into: Sequence[Output | None]) -> list[Any]:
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
        """Lets go of the memory now, though an exception's traceback may keep this object."""
        self.blocks, self._copies, self._results, self.done = {}, {}, {}, np.empty(0, np.uint8)
