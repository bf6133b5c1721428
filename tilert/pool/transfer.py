"""The shared memory of one run in workers, and the copies into and out of it."""

from collections.abc import Callable, Sequence
from typing import Any

from tilert.pool.memory import Block
from tilert.pool.ports import Input, Kind, Output, Stretch, check_room, copy_in, copy_out, shareable
from tilert.pool.program import Extent, Program, typed
from tilert.pool.watch import Watch
from tilert.region import Array


class Transfer:
    def __init__(
        self,
        program: Program,
        inputs: Sequence[Input],
        into: Sequence[Output | None],
        reserve: Callable[[int], Block],
        watch: Watch,
    ) -> None:
        """`reserve` gives the pool's own block, of at least so many bytes."""
        self._specs, self._inputs = program.port_specs, inputs
        self._into = into or [None] * len(program.plan.outputs)
        ports = list(enumerate(zip((*inputs, *self._into), self._specs, strict=True)))
        files = [shareable(x, spec, writable=port >= len(inputs)) for port, (x, spec) in ports]
        kinds = [
            Kind.DIRECT if file else Kind.EITHER if x is None else Kind.COPIED
            for file, (_, (x, _)) in zip(files, ports, strict=True)
        ]
        layout = program.arrangement(tuple(kinds))
        self._copied = layout.ports
        memory = reserve(layout.memory_bytes)
        disk = (
            Block.on_disk(layout.disk_bytes, watch.spill_folder()) if layout.disk_bytes else memory
        )
        self.blocks = {memory.name: memory, disk.name: disk}
        """All but the first last for this run only."""

        def extent(stretch: Stretch) -> Extent:
            return Extent((disk if stretch.on_disk else memory).name, stretch.start, stretch.stop)

        self.extents = [extent(layout.done), extent(layout.arena), extent(layout.spill)]
        """The done bytes, the arena, the spill file, then the ports."""
        names = [*program.plan.inputs, *program.plan.outputs]
        for name, spec, stretch, file in zip(names, self._specs, layout.ports, files, strict=True):
            if stretch:
                self.extents.append(extent(stretch))
                continue
            if file is None:  # an output too large to copy: the caller gets the block itself
                check_room(name, spec)
            block, start = file or (Block.in_memory(spec.nbytes), 0)
            self.blocks[block.name] = block
            self.extents.append(Extent(block.name, start, start + spec.nbytes))

    @property
    def done(self) -> Array:
        return self.extents[0].within(self.blocks)

    def copy_in(self) -> None:
        for port, value in enumerate(self._inputs):
            if self._copied[port]:
                copy_in(value, self._array(port))

    def copy_out(self) -> list[Any]:
        return [
            copy_out(self._array(port), output)
            if self._copied[port]
            else self._array(port)
            if output is None
            else output
            for port, output in enumerate(self._into, len(self._inputs))
        ]

    def _array(self, port: int) -> Array:
        return typed(self.extents[port - len(self._specs)].within(self.blocks), self._specs[port])
