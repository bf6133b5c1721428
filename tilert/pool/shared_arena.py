"""The block of shared memory that a runner keeps from one run to the next."""

from weakref import WeakKeyDictionary

from tilert.pool.transfer import Transfer
from tilert.pool.uploads import Uploads
from tilert.runtime.context import RunContext
from tilert.runtime.memory import MemoryBlock
from tilert.runtime.ports import HUGE_BYTES, Inputs, Into, grown, locate_ports
from tilert.runtime.program import Program


class SharedArena:
    """One block for the done bytes, the arena and the copied ports of whichever program runs."""

    def __init__(self, uploads: Uploads) -> None:
        self._uploads = uploads
        self._block: MemoryBlock | None = None
        self._reusable: WeakKeyDictionary[Program, Transfer] = WeakKeyDictionary()
        """Each program's Transfer for runs that copy every port through the block, and return new
        arrays. Such runs all have the same layout."""

    @property
    def nbytes(self) -> int:
        return self._block.nbytes if self._block else 0

    def transfer(
        self, program: Program, inputs: Inputs, into: Into, context: RunContext
    ) -> Transfer:
        """The Transfer for a run with these inputs and destinations. The block grows if need be."""
        locations = locate_ports(program.plan, (*inputs, *into), True)
        is_reusable = not into and not any(location.file for location in locations)
        if is_reusable and (transfer := self._reusable.get(program)):
            return transfer
        transfer = Transfer(program, locations, self._reserve, context)
        if is_reusable and len(transfer.blocks) == 1:
            self._reusable[program] = transfer
        return transfer

    def release(self, program: Program, transfer: Transfer) -> None:
        """After a run, makes the workers unmap the files and blocks that served only that run.

        The kept block goes too, if it and the workers' scratch memory come to HUGE_BYTES.
        """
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
        """Frees the block, and makes the workers unmap it and the blocks named in `others`."""
        names = [self._block.name, *others] if self._block else []
        self._reusable.clear()
        self._block = None
        self._uploads.revoke(names)

    def _reserve(self, nbytes: int) -> MemoryBlock:
        if self._block and self._block.nbytes < nbytes:
            nbytes = grown(self._block.nbytes, nbytes)
            self.clear()  # The old block is freed before the new one is taken.
        self._block = self._block or MemoryBlock.in_memory(nbytes)
        return self._block
