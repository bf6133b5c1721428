"""Signals that would kill the command make it exit instead, so that it removes unfinished files."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_FATAL = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK", "SIGALRM", "SIGXCPU", "SIGUSR1", "SIGUSR2")
"""What terminals, `timeout` and job schedulers send to end a program. No system has them all."""


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """A signal that is ignored, as SIGHUP is under `nohup`, or already handled, stays so."""
    is_exiting = False

    def exit_once(number: int, _: object) -> None:
        """A closing terminal sends SIGHUP twice, and the second must not stop the clean-up."""
        nonlocal is_exiting
        if not is_exiting:
            is_exiting = True
            sys.exit(128 + number)

    can_handle_signals = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        for number in signal.Signals if can_handle_signals else ():
            if number.name in _FATAL and signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, exit_once))
        yield
