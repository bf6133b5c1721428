"""A set of worker processes, and the conversation with them."""

import selectors
from collections.abc import Callable
from typing import Any, NamedTuple

from tilert.errors import RunTimeout
from tilert.pool import channel
from tilert.pool.process import Death, Worker
from tilert.runtime.context import RunContext
from tilert.runtime.executor import Timing
from tilert.runtime.locks import STARTING_WORKERS

POLL_SECONDS = 0.1
ANSWER_SECONDS = 0.5
"""Outside a run, workers that take longer than this to answer are replaced."""

_PARK = channel.encode(channel.Park())


class WorkerDied(Exception):
    """A worker has died. It has been reaped, and is no longer in the crew."""

    def __init__(self, death: Death) -> None:
        self.death = death


class ParkResult(NamedTuple):
    """What came of parking the crew."""

    timings: dict[Worker, list[Timing]]
    deaths: list[Death]
    failures: list[channel.Failed]


class WorkerGroup:
    def __init__(self) -> None:
        self.workers: list[Worker] = []
        self._selector = getattr(selectors, "PollSelector", selectors.SelectSelector)()

    def ensure_workers(self, count: int) -> list[Worker]:
        """The first `count` workers. Any that are missing, or died while idle, are started."""
        for key, _ in self._selector.select(0) if self.workers else ():
            if not key.data.loading:  # an idle worker has nothing to say but goodbye
                self._remove(key.data)
        while len(self.workers) < count:
            with STARTING_WORKERS:
                self.workers.append(worker := Worker())
            self._selector.register(worker.channel.socket, selectors.EVENT_READ, worker)
        return self.workers[:count]

    def stop(self) -> None:
        """It starts afresh first, so that even another Ctrl-C leaves the crew in order."""
        workers, self.workers, self._selector = self.workers, [], type(self._selector)()
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.stop()

    def send(
        self, worker: Worker, encoded: bytes, context: RunContext, descriptor: int | None = None
    ) -> None:
        worker.channel.set_timeout(context.remaining())
        try:
            worker.channel.send(encoded, descriptor)
        except OSError as error:
            raise self._remove_broken(worker, error, context) from None

    def receive(
        self, context: RunContext, idle: Callable[[], None] | None = None
    ) -> tuple[Worker, Any]:
        """The next message from any worker. Until it comes, `idle` is called now and then."""
        while not (events := self._selector.select(min(context.remaining() or 1, POLL_SECONDS))):
            for worker in self.workers:
                if worker.process.poll() is not None:  # a child of its own holds the socket open
                    raise self._remove_broken(worker, EOFError(), context)
            if idle:
                idle()
        worker = events[0][0].data
        worker.channel.set_timeout(context.remaining())
        try:
            message = worker.channel.receive()
        except (EOFError, OSError) as error:
            raise self._remove_broken(worker, error, context) from None
        if isinstance(message, channel.Loaded):
            worker.loading.remove(message.program)
            worker.programs.add(message.program)
        return worker, message

    def park(self, context: RunContext) -> ParkResult:
        """Waits until every worker has left the run, or has died and been reaped."""
        try:
            return self._park(context)
        except BaseException:  # a late answer would pass for that to the next request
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
        """Housekeeping. If it does not go through at once, the workers are replaced instead."""
        try:
            action(RunContext(ANSWER_SECONDS))
        except BaseException as error:
            self.stop()
            if not isinstance(error, WorkerDied | RunTimeout):
                raise

    def _remove_broken(self, worker: Worker, error: Exception, context: RunContext) -> Exception:
        """A message has broken off, so the worker is of no more use even if it lives."""
        lost = context.expired() if isinstance(error, TimeoutError) else WorkerDied(worker.death())
        self._remove(worker)
        return lost

    def _remove(self, worker: Worker) -> None:
        worker.process.kill()
        self._selector.unregister(worker.channel.socket)
        self.workers.remove(worker)
        worker.stop()
