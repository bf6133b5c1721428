"""Changes a setting of the whole process for a while, in a way that is safe among threads."""

import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager

from tilert import forking


class SharedContext:
    """A context that the first thread to come enters, and the last to go leaves.

    Threads cannot each save and restore a setting. If A enters, B enters, A leaves and B leaves,
    B finishes without the change, and then restores what A had set, for good.
    """

    def __init__(self, make: Callable[[], AbstractContextManager[object]]) -> None:
        self._make = make
        self._entered: AbstractContextManager[object] | None = None
        self._reset()
        forking.in_child(self._reset)

    def _reset(self) -> None:
        """Starts with a free lock and no users, as a forked child must."""
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if self._entered is None:
                context = self._make()
                context.__enter__()
                self._entered = context
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users and self._entered is not None:
                self._entered.__exit__(None, None, None)
                self._entered = None


NO_WARNINGS = SharedContext(lambda: warnings.catch_warnings(action="ignore"))
