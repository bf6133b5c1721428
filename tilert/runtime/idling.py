"""Gives memory back that was kept for a next run which has not come."""

import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

IDLE_SECONDS = 10.0
"""Memory that no run has used for this long is freed within as long again. Taking it anew costs a
run about a millisecond for each 4 MiB."""
NOTICEABLE_BYTES = 4 << 20
"""Less memory than this is not worth a thread to free it."""


class IdleTimer:
    """A thread that calls `trim` now and then, for as long as that says that something is kept.

    `trim` frees what has been unused since the time that it is given, by `time.monotonic`.
    """

    def __init__(self, trim: Callable[[float], bool]) -> None:
        self._trim = trim
        self._thread: threading.Thread | None = None
        self._stopped = threading.Event()

    def start(self) -> None:
        """Does nothing if the thread is running."""
        if self._thread is None or not self._thread.is_alive():
            self._stopped = threading.Event()
            self._thread = threading.Thread(
                target=self._serve, args=(self._stopped,), name="tilert-idle", daemon=True
            )
            with suppress(RuntimeError):  # No thread can start once the interpreter is exiting.
                self._thread.start()

    def stop(self) -> None:
        if self._thread:
            self._thread = None
            self._stopped.set()

    def _serve(self, stopped: threading.Event) -> None:
        while not stopped.wait(IDLE_SECONDS) and self._trim(monotonic() - IDLE_SECONDS):
            pass
