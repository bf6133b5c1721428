"""Steps that Ctrl-C must not cut in half."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from threading import Thread
from typing import TypeVar

Result = TypeVar("Result")


def uninterrupted(step: Callable[[], Result]) -> Result:
    """Calls `step`. An interrupt is raised before the step begins or after it ends, never within.

    Python runs signal handlers in the main thread only, so the step gets a thread of its own.
    """
    future: Future[Result] = Future()

    def work() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(step())
            except BaseException as error:
                future.set_exception(error)

    try:
        Thread(target=work, name="tilert-storage").start()
        return future.result()
    finally:
        future.cancel()
        while not future.done():
            with suppress(KeyboardInterrupt, SystemExit):  # An earlier one is on its way out.
                future.exception()
