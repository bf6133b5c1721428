"""Sends workers the programs and blocks that they lack, and has them drop those out of use."""

from weakref import WeakValueDictionary

from tilert.pool import channel
from tilert.pool.group import WorkerGroup
from tilert.pool.process import Worker, import_paths
from tilert.runtime.context import RunContext
from tilert.runtime.program import Executable
from tilert.runtime.user_files import Shared


class Uploads:
    """Tracks what workers have been sent, by weak reference, to notice when the caller drops it."""

    def __init__(self, group: WorkerGroup) -> None:
        self._group = group
        self._programs: WeakValueDictionary[int, Executable] = WeakValueDictionary()
        self._blocks: WeakValueDictionary[str, Shared] = WeakValueDictionary()
        """The blocks that workers were sent, and that the caller still has."""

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
        self._programs[number] = program
        self._blocks.update(blocks)
        self.prune(context)
        for worker in workers:
            for block in (block for name, block in blocks.items() if name not in worker.blocks):
                attach = channel.Attach(block.name, block.nbytes, block.writable)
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
        """Makes the workers unmap these blocks, and waits for that unless one is still loading."""
        for name in names:
            self._blocks.pop(name, None)
        self._group.do_or_stop(self.prune)
        if not any(worker.loading for worker in self._group.workers):
            self._group.do_or_stop(self._group.park)

    def prune(self, context: RunContext) -> None:
        """Sends each worker a Forget for the programs and blocks that the caller no longer has."""
        programs, blocks = set(self._programs), set(self._blocks)
        for worker in self._group.workers:
            stale = channel.Forget(worker.programs - programs, worker.blocks - blocks)
            if stale.programs or stale.blocks:
                self._group.send(worker, channel.encode(stale), context)
                worker.programs -= stale.programs
                worker.blocks -= stale.blocks
                worker.binding = None
