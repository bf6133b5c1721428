"""The shared memory of a run in workers, and the copies into and out of it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tilert.pool.memory import Block
from tilert.pool.ports import Input, Kind, Output, Stretch, check_room, copy_in, copy_out, shareable
from tilert.pool.program import Extent, Program, typed
from tilert.pool.watch import Watch

Files: TypeAlias = dict[int, tuple[Block, int]]
"""For each port that workers can reach where it lies: its block, and where it starts there."""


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
        reserve: Callable[[int], Block],
        watch: Watch,
    ) -> None:
        """`reserve` gives the pool's own block, of at least so many bytes."""
        plan, specs = program.plan, program.port_specs
        kinds = [Kind.COPIED] * len(plan.inputs) + [
            Kind.EITHER if x is None else Kind.COPIED for x in into or [None] * len(plan.outputs)
        ]
        layout = program.arrangement(
            tuple(Kind.DIRECT if port in files else kind for port, kind in enumerate(kinds))
        )
        self._copied, self._first_output = layout.ports, len(plan.inputs)
        memory = reserve(layout.memory_bytes)
        disk = (
            Block.on_disk(layout.disk_bytes, watch.spill_folder()) if layout.disk_bytes else memory
        )
        self.blocks = {memory.name: memory, disk.name: disk}
        """All but the first last for one run only."""

        def extent(stretch: Stretch) -> Extent:
            return Extent((disk if stretch.on_disk else memory).name, stretch.start, stretch.stop)

        ports = []
        for port, name in enumerate([*plan.inputs, *plan.outputs]):
            if stretch := layout.ports[port]:
                ports.append(extent(stretch))
                continue
            if port not in files:  # an output too large to copy: the caller gets the block itself
                check_room(name, specs[port])
            block, start = files.get(port) or (Block.in_memory(specs[port].nbytes), 0)
            self.blocks[block.name] = block
            ports.append(Extent(block.name, start, start + specs[port].nbytes))
        self.extents = [extent(layout.done), extent(layout.arena), extent(layout.spill), *ports]
        self.done = self.extents[0].within(self.blocks)
        self._arrays = [
            typed(port.within(self.blocks), spec) for port, spec in zip(ports, specs, strict=True)
        ]

    def copy_in(self, inputs: Sequence[Input]) -> None:
        for port, value in enumerate(inputs):
            if self._copied[port]:
                copy_in(value, self._arrays[port])

    def copy_out(self, into: Sequence[Output | None]) -> list[Any]:
        outputs = []
        for port in range(self._first_output, len(self._arrays)):
            array, output = self._arrays[port], into[port - self._first_output] if into else None
            if self._copied[port]:
                output = copy_out(array, output)
            outputs.append(array if output is None else output)
        return outputs

    def release(self) -> None:
        """Lets go of the memory now, though an exception's traceback may keep this object."""
        self.blocks, self._arrays, self.done = {}, [], np.empty(0, np.uint8)
