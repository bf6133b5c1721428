"""The threads on which `run_async` runs a model and calls back."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from tilert import forking
from tilert.region import Array

Callback = Callable[[list[Array], Any, str], object]
"""Takes the outputs, the caller's own data, and an error's message, which is "" after success."""


def start(run: Callable[[], list[Array]], callback: Callback, user_data: Any) -> None:
    """Returns at once. A process does not exit before the runs that it has started are done."""
    _threads().submit(_run_and_report, run, callback, user_data)


def _run_and_report(run: Callable[[], list[Array]], callback: Callback, user_data: Any) -> None:
    try:
        outputs, message = run(), ""
    except Exception as error:
        outputs, message = [], str(error) or type(error).__name__
    try:
        callback(outputs, user_data, message)
    except Exception as error:  # Nobody holds the Future, which would keep it to itself.
        sys.excepthook(type(error), error, error.__traceback__)


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="tilert-run-async")


forking.in_child(_threads.cache_clear)
