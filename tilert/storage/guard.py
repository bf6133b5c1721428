"""Turns a file that changes during a run into an InputError.

A file that is written again would give a mix of old and new cells, so its stamp is compared
afterwards. A mapped file that is cut off is worse: a read beyond its end raises SIGBUS, which
ends the process. While files are guarded, a handler therefore maps zeros over any that has changed.
The interrupted read then goes on, and the comparison refuses its result.
"""

import ctypes
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from tilert import forking
from tilert.errors import InputError
from tilert.region import Array
from tilert.storage.mapping import ANONYMOUS, map_over, memmap_of
from tilert.storage.stamps import Stamp

SIGACTION_BYTES = 256
"""More than any system's `struct sigaction`, which is only saved and put back."""

_UNGUARDED = nullcontext()


def guarding(values: Iterable[object]) -> AbstractContextManager[None]:
    """Guards the files behind those of `values` that are memmaps, or views of one."""
    files = []
    for value in values:
        if isinstance(value, np.ndarray) and value.base is not None:
            memmap = memmap_of(value)
            if memmap is not None and memmap.filename:
                with suppress(OSError):  # nobody can change a file that has lost its name
                    files.append(_MappedFile(value, memmap))
    return _guard(files) if files else _UNGUARDED


def unchanged(stamps: Iterable[tuple[Path, Stamp]]) -> AbstractContextManager[None]:
    """For reading files by name: they must still have these stamps afterwards."""

    def changed() -> Iterator[Path]:
        for path, stamp in stamps:
            with suppress(OSError):
                if Stamp.of(path) == stamp:
                    continue
            yield path

    return _refusing(changed)


@contextmanager
def _guard(files: list["_MappedFile"]) -> Iterator[None]:
    try:
        _BUS_ERRORS.add(files)
        with _refusing(lambda: (x.path for x in files if x.blanked_by or x.is_spoilt())):
            yield
    finally:
        _BUS_ERRORS.remove(files)


@contextmanager
def _refusing(changed: Callable[[], Iterator[Path]]) -> Iterator[None]:
    def check() -> None:
        if path := next(changed(), None):
            raise InputError(f"{path} changed while it was in use; run again")

    try:
        yield
    except Exception:  # a changed file is the likely cause, as when it has killed the workers
        check()
        raise
    check()


class _MappedFile:
    """The file behind a memmap, and the stamp that it had when the guard began."""

    def __init__(self, view: Array, memmap: Any) -> None:
        self.path, self._memmap = Path(memmap.filename), memmap
        opened = getattr(memmap.base, "stamp", None)
        self._stamp: Stamp = opened or Stamp.of(self.path)
        self._end = memmap.offset + memmap.nbytes
        is_whole_file = view.nbytes == memmap.nbytes and self._end == self._stamp.size
        self._must_stay = bool(opened) or (is_whole_file and memmap.mode == "r")
        """Whether any write spoils the run. A caller may write to other parts of its own file."""
        self.blanked_by: set[int] = set()
        """The threads that have mapped zeros over it."""

    def is_spoilt(self) -> bool:
        """Whether the file has changed in a way that makes the run's result unreliable."""
        now = self._stamp_now()
        return now != self._stamp if self._must_stay else now.size < self._end <= self._stamp.size

    def blank(self) -> bool:
        """Maps zeros over it, if it may be why this thread got a bus error."""
        now, thread = self._stamp_now(), threading.get_ident()
        if thread in self.blanked_by or (now == self._stamp and now.size >= self._end):
            return False
        self.blanked_by.add(thread)
        map_over(self._memmap.base, ANONYMOUS, writable=self._memmap.mode != "r", private=True)
        return True

    def restore(self) -> None:
        """Maps the file again, since the array may be the caller's and must not stay zeros."""
        memmap = self._memmap
        start = self._end - len(memmap.base)
        writable, private = memmap.mode != "r", memmap.mode == "c"
        with suppress(OSError), self.path.open("r+b" if writable and not private else "rb") as file:
            map_over(memmap.base, file.fileno(), writable=writable, offset=start, private=private)

    def _stamp_now(self) -> Stamp:
        """A mapping keeps the old contents of a file that is removed, or replaced by another."""
        with suppress(OSError):
            if (now := Stamp.of(self.path)).inode == self._stamp.inode:
                return now
        return self._stamp


class _BusErrors:
    """The handler of SIGBUS. It is installed only while some thread guards a file.

    The module `signal` cannot serve: its handlers run later, and the faulting read would repeat
    for ever. The signal comes from a plain load or store, so the thread may safely run Python.
    """

    def __init__(self) -> None:
        self._lock = forking.awaited_lock()
        self._files: set[_MappedFile] = set()
        self._previous = ctypes.create_string_buffer(SIGACTION_BYTES)
        self._handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(self._handle)

    def add(self, files: list[_MappedFile]) -> None:
        if sys.platform == "win32":  # it lets nobody cut off a mapped file
            return
        with self._lock:
            if not self._files:
                libc = ctypes.CDLL(None)
                libc.sigaction(signal.SIGBUS, None, self._previous)
                libc.signal(signal.SIGBUS, self._handler)
            self._files.update(files)

    def remove(self, files: list[_MappedFile]) -> None:
        with self._lock:
            was_installed = bool(self._files)
            self._files.difference_update(files)
            for file in files:
                if file.blanked_by:
                    file.restore()
            if was_installed and not self._files:
                self._uninstall()

    def _handle(self, number: int) -> None:
        if not [file for file in self._files.copy() if file.blank()]:
            self._uninstall()  # the fault is somebody else's, and takes its usual course
            signal.raise_signal(number)

    def _uninstall(self) -> None:
        if sys.platform != "win32":
            ctypes.CDLL(None).sigaction(signal.SIGBUS, self._previous, None)


_BUS_ERRORS = _BusErrors()
