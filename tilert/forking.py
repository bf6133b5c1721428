"""Locks and caches that stay usable in a forked child process.

A child has only the thread that forked, so a lock that another thread held at that moment would
stay locked in the child for ever.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

WAITING_SECONDS = 0.05
"""The time between a waiting thread's calls of `pause`, and so how late it may notice a timeout."""


def in_child(repair: Callable[[], object]) -> None:
    """Registers `repair` to be called in every child that this process forks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=repair)


def awaited_lock() -> "threading.RLock":
    """Makes a lock that `fork` waits for, to guard work that a child could not repair.

    The lock lives as long as the process, since fork handlers cannot be removed. No thread may wait
    for one such lock while it holds another, or a fork could deadlock.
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
        # An RLock raises if this thread did not get it, as when `pause` gave up.
        with suppress(RuntimeError):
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
