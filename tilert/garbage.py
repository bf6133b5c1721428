"""Keeps Python's cycle collector from searching, again and again, objects that all stay alive."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

YOUNG_OBJECTS = 50_000
"""How many new objects make the collector run, in place of the usual 700 or 2,000. So many take a
few MiB, which bounds the garbage that waits."""


@contextmanager
def rarely_collected() -> Iterator[None]:
    """For importing, loading and planning, of which the collector would take a seventh.

    In a program that has imported a large framework, it would take more.
    """
    usual, *older = gc.get_threshold()
    if not 0 < usual < YOUNG_OBJECTS:  # Another thread is in such a block, or the program chose so.
        yield
        return
    try:
        gc.set_threshold(YOUNG_OBJECTS, *older)
        yield
    finally:
        if gc.get_threshold()[0] == YOUNG_OBJECTS:
            gc.set_threshold(usual, *older)
