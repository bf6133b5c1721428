"""The shared memory that the pool keeps between runs, and how each Program lies in it."""

from weakref import WeakKeyDictionary

from tilert.pool.transfer import Transfer
from tilert.pool.uploads import Uploads
from tilert.runtime.context import RunContext
from tilert.runtime.memory import MemoryBlock
from tilert.runtime.ports import HUGE_BYTES, Inputs, Into, locate_ports
from tilert.runtime.program import Program


class SharedArena:
    def __init__(self, uploads: Uploads) -> None:
        self._uploads = uploads
        self._block: MemoryBlock | None = None
        self._reusable: WeakKeyDictionary[Program, Transfer] = WeakKeyDictionary()
        """For runs that copy every port through the block, and return new arrays."""

    def transfer(
        self, program: Program, inputs: Inputs, into: Into, context: RunContext
    ) -> Transfer:
        locations = locate_ports(program.port_specs, (*inputs, *into), len(inputs), True)
        is_reusable = not into and not any(location.file for location in locations)
        if is_reusable and (transfer := self._reusable.get(program)):
            return transfer
        transfer = Transfer(program, locations, self._reserve, context)
        if is_reusable and len(transfer.blocks) == 1:
            self._reusable[program] = transfer
        return transfer

    def release(self, program: Program, transfer: Transfer) -> None:
        """Ends the hold of workers on files, on outputs, and on the memory of a large run."""
        assert self._block
        plan = program.plan
        is_large = self._block.nbytes + plan.workers * plan.scratch_bytes >= HUGE_BYTES
        if is_large or len(transfer.blocks) > 1:
            names = [name for name in transfer.blocks if name != self._block.name]
            transfer.release()
            if is_large:
                self.clear(*names)
            else:
                self._uploads.revoke(names)

    def clear(self, *others: str) -> None:
        names = [self._block.name, *others] if self._block else []
        self._reusable.clear()
        self._block = None
        self._uploads.revoke(names)

    def _reserve(self, nbytes: int) -> MemoryBlock:
        if self._block and self._block.nbytes < nbytes:
            self.clear()  # free the old one first
        self._block = self._block or MemoryBlock.in_memory(nbytes)
        return self._block
