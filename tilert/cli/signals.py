"""Signals that would kill the command make it exit instead, so that it removes unfinished files."""

import signal
import threading
import weakref
from _thread import interrupt_main
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_FATAL = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK", "SIGALRM", "SIGXCPU", "SIGUSR1", "SIGUSR2")
"""What terminals, `timeout` and job schedulers send to end a program. No system has them all."""
RETRY_SECONDS = 0.05
"""The wait before a lost exit is raised again, by which time the code that lost it has ended."""


class _Exit(SystemExit):
    """Unlike SystemExit itself, it can have a finalizer."""


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """A signal that is ignored, as SIGHUP is under `nohup`, or already handled, stays so."""
    latest: weakref.finalize[Any, _Exit] | None = None

    def watched(error: _Exit, number: int) -> _Exit:
        """Python drops what a handler raises within `__del__` or a callback from C."""
        nonlocal latest
        retry = threading.Timer(RETRY_SECONDS, interrupt_main, [number])
        retry.daemon = True
        latest = weakref.finalize(error, retry.start)
        return error

    def exit_once(number: int, _: object) -> None:
        """A closing terminal sends SIGHUP twice, and the second must not stop the clean-up."""
        if not (latest and latest.alive):
            raise watched(_Exit(128 + number), number)

    can_handle_signals = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        stack.callback(lambda: latest and latest.detach())
        for number in signal.Signals if can_handle_signals else ():
            if number.name in _FATAL and signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, exit_once))
        yield
