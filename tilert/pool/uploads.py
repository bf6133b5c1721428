"""Sends workers the programs and blocks that they lack, and has them drop those out of use."""

from collections.abc import Sequence
from functools import partial
from weakref import WeakValueDictionary

from tilert.pool import channel
from tilert.pool.group import WorkerGroup
from tilert.pool.process import Worker, import_paths
from tilert.runtime.context import RunContext
from tilert.runtime.program import Executable
from tilert.runtime.user_files import Shared, UserFile

_programs: WeakValueDictionary[int, Executable] = WeakValueDictionary()
_blocks: WeakValueDictionary[str, Shared] = WeakValueDictionary()
"""What any workers were sent, and the caller still has. The references are weak, so that it shows
when the caller drops something."""


class Uploads:
    """Keeps the workers of one group supplied."""

    def __init__(self, group: WorkerGroup) -> None:
        self._group = group

    def send(
        self,
        workers: list[Worker],
        program: Executable,
        blocks: dict[str, Shared],
        context: RunContext,
    ) -> channel.Failed | None:
        """Has the workers map `blocks` and the program's own blocks, and load the program.

        Returns None once all have loaded it, or the first report of a failure.
        """
        number = program.number
        if all(number in x.programs and x.blocks.issuperset(blocks) for x in workers):
            return None
        load = channel.encode(channel.Load(number, program.pickled, import_paths()))
        blocks = blocks | program.blocks
        _programs[number] = program
        _blocks.update(blocks)
        self.prune(context)
        for worker in workers:
            for block in (block for name, block in blocks.items() if name not in worker.blocks):
                path = str(block.path) if isinstance(block, UserFile) else None
                attach = channel.Attach(block.name, block.nbytes, block.writable, path)
                with block.shared() as descriptor:
                    self._group.send(worker, channel.encode(attach), context, descriptor)
                worker.blocks.add(block.name)
            if number not in worker.programs and number not in worker.loading:
                self._group.send(worker, load, context)
                worker.loading.add(number)
        while any(worker.loading for worker in workers):
            _, message = self._group.receive(context)
            if isinstance(message, channel.Failed):
                return message
        return None

    def revoke(self, names: list[str]) -> None:
        """Makes the workers unmap these blocks, and waits for that unless one is still busy."""
        for name in names:
            _blocks.pop(name, None)
        self._group.do_or_stop(self.prune)
        if all(worker.ready_since and not worker.loading for worker in self._group.workers):
            self._group.do_or_stop(self._group.park)

    def rest(self, workers: list[Worker]) -> None:
        """Has some workers give back all the memory that only a run needs."""
        self._group.do_or_stop(partial(self.prune, resting=workers))

    def prune(self, context: RunContext, resting: Sequence[Worker] = ()) -> None:
        """Sends each worker a Forget for the programs and blocks that the caller no longer has."""
        for worker in self._group.workers:
            programs = {number for number in worker.programs if number not in _programs}
            blocks = {name for name in worker.blocks if name not in _blocks}
            stale = channel.Forget(programs, blocks, worker in resting)
            if programs or blocks or (stale.trims_heap and worker.binding):
                self._group.send(worker, channel.encode(stale), context)
                worker.programs -= programs
                worker.blocks -= blocks
                worker.binding = None
