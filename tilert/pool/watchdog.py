"""Ends a worker when its caller ends, however that happens.

A worker's standard input is a pipe that only the caller holds open, so it closes with the caller.
"""

import ctypes
import os
import signal
import sys
import threading
from contextlib import suppress

WT_EXECUTEONLYONCE = 8
"""Windows' flag for a wait that ends with its first callback."""


def exit_with_caller() -> None:
    """Starts to watch the pipe, and puts the null device in its place as standard input."""
    pipe, nothing = os.dup(0), os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)
    _exit_without_python(pipe)
    threading.Thread(target=_exit_at_end_of_file, args=(pipe,), daemon=True).start()


def _exit_without_python(pipe: int) -> None:
    """Has the system call its own exit function, which works even while a kernel holds the GIL.

    That function is the handler of SIGIO, which comes when the pipe closes. On Windows it is the
    callback of a wait for the caller's process.
    """
    if sys.platform == "win32":
        from _winapi import INFINITE, SYNCHRONIZE, OpenProcess

        kernel32, wait = ctypes.windll.kernel32, ctypes.byref(ctypes.c_void_p())
        with suppress(OSError):
            caller = ctypes.c_void_p(OpenProcess(SYNCHRONIZE, False, os.getppid()))
            kernel32.RegisterWaitForSingleObject(
                wait, caller, kernel32.ExitProcess, None, INFINITE, WT_EXECUTEONLYONCE
            )
    else:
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
