"""Starts and stops a set of worker processes, and exchanges messages with them."""

import selectors
from collections.abc import Callable
from time import monotonic
from typing import Any, NamedTuple

from tilert.errors import RunTimeout
from tilert.pool import channel
from tilert.pool.process import Death, Worker
from tilert.runtime.context import RunContext
from tilert.runtime.executor import Timing

POLL_SECONDS = 0.1
"""The longest that the caller sleeps in one wait, before it checks the timeout again and, during a
run, looks for dead workers and reports progress."""
ANSWER_SECONDS = 0.5
"""How long workers get to answer outside a run, or to leave a cancelled one. After that they are
killed, and the next run starts new ones."""

_PARK = channel.encode(channel.Park())
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
"""A kind of selector that holds no descriptor of its own."""


class WorkerDied(Exception):
    """A worker has died. It has been reaped, and removed from its WorkerGroup."""

    def __init__(self, death: Death) -> None:
        self.death = death


class ParkResult(NamedTuple):
    """What the workers answered to Park, and the deaths and failures noticed meanwhile."""

    timings: dict[Worker, list[Timing]]
    deaths: list[Death]
    failures: list[channel.Failed]


class WorkerGroup:
    """Some living workers. Sending to or receiving from one that has died raises WorkerDied."""

    def __init__(self) -> None:
        self.workers: list[Worker] = []
        """The pool moves workers from one group to another by changing this list."""
        self._watched: tuple[list[Worker], selectors.BaseSelector] = [], _Selector()

    def ensure_workers(self, count: int) -> list[Worker]:
        """The workers, after starting any that are missing or died while idle."""
        self.collect()
        while len(self.workers) < count:
            self.workers.append(Worker())
        return list(self.workers)

    def are_ready(self, count: int) -> bool:
        """Whether `count` workers have finished starting. Any that are missing are started."""
        if len(self.workers) == count and all(worker.ready_since for worker in self.workers):
            return True
        return all(worker.ready_since for worker in self.ensure_workers(count))

    def collect(self) -> None:
        """Reads what idle workers have said, without waiting, and removes the dead and unusable."""
        while self.workers and (events := self._selector().select(0)):
            worker = events[0][0].data
            try:
                if isinstance(self._read(worker, RunContext(ANSWER_SECONDS)), channel.Failed):
                    self.remove(worker)
            except (WorkerDied, RunTimeout):
                pass
            except BaseException:  # A message may have broken off.
                self.stop()
                raise

    def remove(self, worker: Worker) -> None:
        worker.process.kill()
        self.workers.remove(worker)
        worker.stop()

    def stop(self) -> None:
        """Kills all workers. The list is emptied first, so that a Ctrl-C here leaves it valid."""
        workers, self.workers = self.workers, []
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.stop()

    def send(
        self, worker: Worker, encoded: bytes, context: RunContext, descriptor: int | None = None
    ) -> None:
        """Sends encoded messages to one worker, within the run's timeout."""
        worker.channel.set_timeout(context.remaining())
        try:
            worker.channel.send(encoded, descriptor)
        except OSError as error:
            raise self._remove_broken(worker, error, context) from None

    def receive(
        self, context: RunContext, idle: Callable[[], None] | None = None
    ) -> tuple[Worker, Any]:
        """The next message from any worker. Until it comes, `idle` is called every POLL_SECONDS."""
        select = self._selector().select
        while not (events := select(min(context.remaining() or 1, POLL_SECONDS))):
            for worker in self.workers:
                # A dead worker's socket stays open if a child process of the worker holds it.
                if worker.process.poll() is not None:
                    raise self._remove_broken(worker, EOFError(), context)
            if idle:
                idle()
        worker = events[0][0].data
        return worker, self._read(worker, context)

    def park(self, context: RunContext) -> ParkResult:
        """Waits until every worker has left the run, or has died and been reaped."""
        try:
            return self._park(context)
        except BaseException:  # A late Parked would be mistaken for the answer to the next Park.
            self.stop()
            raise

    def _park(self, context: RunContext) -> ParkResult:
        parked, unsent = ParkResult({}, [], []), list(self.workers)
        while any(worker not in parked.timings for worker in self.workers):
            try:
                while unsent:
                    self.send(unsent.pop(), _PARK, context)
                worker, message = self.receive(context)
            except WorkerDied as died:
                parked.deaths.append(died.death)
                continue
            if isinstance(message, channel.Parked):
                parked.timings[worker] = message.timings
            elif isinstance(message, channel.Failed):
                parked.failures.append(message)
        return parked

    def do_or_stop(self, action: Callable[[RunContext], object]) -> None:
        """Does something with the workers outside a run, allowing it ANSWER_SECONDS.

        If it takes longer or a worker dies, all workers are stopped instead, and nothing is raised.
        """
        try:
            action(RunContext(ANSWER_SECONDS))
        except BaseException as error:
            self.stop()
            if not isinstance(error, WorkerDied | RunTimeout):
                raise

    def _selector(self) -> selectors.BaseSelector:
        """A selector for the sockets of the present workers."""
        if self._watched[0] != self.workers:
            selector = _Selector()
            for worker in self.workers:
                selector.register(worker.channel.socket, selectors.EVENT_READ, worker)
            self._watched = list(self.workers), selector
        return self._watched[1]

    def _read(self, worker: Worker, context: RunContext) -> Any:
        """A message that has begun to arrive. What it says of the worker is noted."""
        worker.channel.set_timeout(context.remaining())
        try:
            message = worker.channel.receive()
        except (EOFError, OSError) as error:
            raise self._remove_broken(worker, error, context) from None
        if isinstance(message, channel.Loaded):
            worker.loading.remove(message.program)
            worker.programs.add(message.program)
        elif isinstance(message, channel.Ready):
            worker.ready_since = monotonic()
        return message

    def _remove_broken(self, worker: Worker, error: Exception, context: RunContext) -> Exception:
        """Removes a worker whose message broke off, dead or alive. Returns the error to raise."""
        lost = context.expired() if isinstance(error, TimeoutError) else WorkerDied(worker.death())
        self.remove(worker)
        return lost
