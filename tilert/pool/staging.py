"""The shared memory that the pool keeps between runs, and how each Program lies in it."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from tilert.pool.memory import Block
from tilert.pool.ports import HUGE_BYTES, Input, Output
from tilert.pool.program import Program
from tilert.pool.supplies import Supplies
from tilert.pool.transfer import Transfer, files_behind
from tilert.pool.watch import Watch


class Staging:
    def __init__(self, supplies: Supplies) -> None:
        self._supplies = supplies
        self._block: Block | None = None
        self._usual: WeakKeyDictionary[Program, Transfer] = WeakKeyDictionary()
        """For runs that copy every port through the block, and return new arrays."""

    def transfer(
        self, program: Program, inputs: Sequence[Input], into: Sequence[Output | None], watch: Watch
    ) -> Transfer:
        files = files_behind(program, inputs, into)
        is_usual = not into and not files
        if is_usual and (transfer := self._usual.get(program)):
            return transfer
        transfer = Transfer(program, files, into, self._reserve, watch)
        if is_usual and len(transfer.blocks) == 1:
            self._usual[program] = transfer
        return transfer

    def give_back(self, program: Program, transfer: Transfer) -> None:
        """Ends the hold of workers on files, on outputs, and on the memory of a large run."""
        assert self._block
        plan = program.plan
        is_large = self._block.nbytes + plan.workers * plan.scratch_bytes >= HUGE_BYTES
        if is_large or len(transfer.blocks) > 1:
            passing = [name for name in transfer.blocks if is_large or name != self._block.name]
            transfer.release()
            if is_large:
                self._usual.clear()
                self._block = None
            self._supplies.recall(passing)

    def clear(self) -> None:
        names = [self._block.name] if self._block else []
        self._usual.clear()
        self._block = None
        self._supplies.recall(names)

    def _reserve(self, nbytes: int) -> Block:
        if self._block and self._block.nbytes < nbytes:
            self.clear()  # free the old one first
        self._block = self._block or Block.in_memory(nbytes)
        return self._block
