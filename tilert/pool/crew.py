"""A set of worker processes, and the conversation with them."""

import selectors
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tilert.pool import channel
from tilert.pool.process import Worker
from tilert.pool.watch import Watch

IDLE_SECONDS = 0.1


class Died(Exception):
    def __init__(self, worker: Worker) -> None:
        super().__init__(worker.obituary())


class Crew:
    def __init__(self) -> None:
        self.workers: list[Worker] = []
        self._selector = getattr(selectors, "PollSelector", selectors.SelectSelector)()

    def muster(self, count: int) -> list[Worker]:
        """The first `count` workers. Any that are missing, or died while idle, are started."""
        for key, _ in self._selector.select(0):  # an idle worker has nothing to say but goodbye
            self._dismiss(key.data)
        while len(self.workers) < count:
            worker = Worker()
            self.workers.append(worker)
            self._selector.register(worker.channel.socket, selectors.EVENT_READ, worker)
        return self.workers[:count]

    def stop(self) -> None:
        for worker in list(self.workers):
            self._dismiss(worker)

    def listen(self, watch: Watch, idle: Callable[[], None] | None = None) -> tuple[Worker, Any]:
        """The next message from any worker. Until it comes, `idle` is called now and then."""
        while not (events := self._selector.select(min(watch.remaining() or 1, IDLE_SECONDS))):
            if idle:
                idle()
        worker: Worker = events[0][0].data
        with self.talking_to(worker, watch):
            return worker, worker.channel.receive()

    def park(self, workers: list[Worker], watch: Watch) -> list[channel.Parked]:
        """Waits until each has left the run, dropping whatever else they say."""
        self.tell(workers, channel.encode(channel.Park()), watch)
        answers: dict[Worker, channel.Parked] = {}
        while len(answers) < len(workers):
            worker, message = self.listen(watch)
            if isinstance(message, channel.Parked):
                answers[worker] = message
        return [answers[worker] for worker in workers]

    def tell(self, workers: list[Worker], encoded: bytes, watch: Watch) -> None:
        for worker in workers:
            with self.talking_to(worker, watch):
                worker.channel.send(encoded)

    @contextmanager
    def talking_to(self, worker: Worker, watch: Watch) -> Iterator[None]:
        """Applies the deadline, and turns a broken connection into Died."""
        connection, remaining = worker.channel.socket, watch.remaining()
        if remaining != connection.gettimeout():
            connection.settimeout(remaining)
        try:
            yield
        except TimeoutError:
            raise watch.expired() from None
        except (EOFError, OSError):
            raise Died(worker) from None

    def _dismiss(self, worker: Worker) -> None:
        self.workers.remove(worker)
        self._selector.unregister(worker.channel.socket)
        worker.stop()
