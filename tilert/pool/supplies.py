"""Sends workers the programs and blocks that they lack, and takes back what is out of use."""

from weakref import WeakValueDictionary

from tilert.pool import channel
from tilert.pool.crew import Crew
from tilert.pool.process import Worker, import_paths
from tilert.pool.program import Program
from tilert.pool.user_files import Shared
from tilert.pool.watch import Watch


class Supplies:
    def __init__(self, crew: Crew) -> None:
        self._crew = crew
        self._programs: WeakValueDictionary[int, Program] = WeakValueDictionary()
        self._blocks: WeakValueDictionary[str, Shared] = WeakValueDictionary()
        """Those that workers were sent, and that the caller still has."""

    def send(
        self, workers: list[Worker], program: Program, blocks: dict[str, Shared], watch: Watch
    ) -> channel.Failed | None:
        """Returns once all have loaded the program, or one has failed."""
        number = program.number
        if all(number in x.programs and x.blocks.issuperset(blocks) for x in workers):
            return None
        load = channel.encode(channel.Load(number, program.shipped(), import_paths()))
        blocks = blocks | program.blocks
        self._programs[number] = program
        self._blocks.update(blocks)
        self.prune(watch)
        for worker in workers:
            for block in (block for name, block in blocks.items() if name not in worker.blocks):
                attach = channel.Attach(block.name, block.nbytes, block.writable)
                with block.shared() as descriptor:
                    self._crew.tell(worker, channel.encode(attach), watch, descriptor)
                worker.blocks.add(block.name)
            if number not in worker.programs and number not in worker.loading:
                self._crew.tell(worker, load, watch)
                worker.loading.add(number)
        while any(worker.loading for worker in workers):
            _, message = self._crew.listen(watch)
            if isinstance(message, channel.Failed):
                return message
        return None

    def recall(self, names: list[str]) -> None:
        """Returns once no worker has these blocks."""
        for name in names:
            self._blocks.pop(name, None)
        self._crew.settle(self.prune)
        if not any(worker.loading for worker in self._crew.workers):
            self._crew.settle(self._crew.park)

    def prune(self, watch: Watch) -> None:
        """Makes workers let go of what the caller no longer has."""
        programs, blocks = set(self._programs), set(self._blocks)
        for worker in self._crew.workers:
            stale = channel.Forget(worker.programs - programs, worker.blocks - blocks)
            if stale.programs or stale.blocks:
                self._crew.tell(worker, channel.encode(stale), watch)
                worker.programs -= stale.programs
                worker.blocks -= stale.blocks
                worker.binding = None
