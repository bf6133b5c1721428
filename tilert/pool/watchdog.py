"""Ends a worker when its caller ends, however that happens.

A worker's standard input is a pipe that only the caller holds open, so it closes with the caller.
"""

import ctypes
import os
import signal
import sys
import threading
from contextlib import suppress


def exit_with_caller() -> None:
    """Starts to watch the pipe, and puts the null device in its place as standard input."""
    pipe, nothing = os.dup(0), os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)
    _exit_on_signal(pipe)
    threading.Thread(target=_exit_at_end_of_file, args=(pipe,), daemon=True).start()


def _exit_on_signal(pipe: int) -> None:
    """Has the system send SIGIO when the pipe closes.

    The handler is C's `_exit` itself, so it works even while a kernel holds the GIL.
    """
    if sys.platform != "win32":
        import fcntl

        libc = ctypes.CDLL(None)
        libc.signal(int(signal.SIGIO), libc["_exit"])
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGIO])
        with suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def _exit_at_end_of_file(pipe: int) -> None:
    """Waits for the pipe to close. This covers one that closed early, and systems with no SIGIO."""
    with suppress(OSError):
        os.read(pipe, 1)
    os._exit(0)
