"""A forked child has one thread, and a lock that another held would stay locked there for ever."""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

WAITING_SECONDS = 0.05
"""How often a thread that waits for a lock looks at its timeout."""


def in_child(repair: Callable[[], object]) -> None:
    """Has `repair` called in every forked child."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=repair)


def awaited_lock() -> "threading.RLock":
    """A lock that `fork` waits for, around work that a child could not repair. It is never freed.

    No thread may wait for one of these while it holds another.
    """
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock


@contextmanager
def holding(lock: "threading.RLock", pause: Callable[[], object]) -> Iterator[None]:
    """Like `with lock`, but calls `pause` while it waits, which may raise to give up."""
    try:
        while not lock.acquire(timeout=WAITING_SECONDS):
            pause()
        yield
    finally:
        with suppress(RuntimeError):  # an RLock knows whether this thread got it
            lock.release()


if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        """Without the lock that Python 3.11 shares between all instances."""

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))
