"""Files and folders that appear whole or not at all, even if Ctrl-C is pressed."""

import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Thread
from typing import BinaryIO, TypeVar

Result = TypeVar("Result")


class Replacement:
    """A hidden file or folder, which will take the place of `path`. A link is written through."""

    def __init__(self, path: Path) -> None:
        self.path, self._target = path, path.resolve()
        self.hidden = self._beside()

    def finish(self) -> None:
        """Gets all that was written onto the disk."""
        with self.hidden.open("r+b") as file:
            os.fsync(file.fileno())

    def publish(self) -> None:
        """Moves it into place, with the permissions of what it replaces."""
        with suppress(FileNotFoundError):
            shutil.copymode(self._target, self.hidden)
        if self._target.is_dir():
            uninterrupted(self._swap)
            return
        try:
            self.hidden.replace(self._target)
        except PermissionError:
            if sys.platform != "win32" or not os.access(self._target, os.W_OK):
                raise
            uninterrupted(self._swap)  # Windows replaces no mapped file, but lets it move aside.

    def discard(self) -> None:
        """Removes the hidden file. After `publish` there is none."""
        if self.hidden.is_dir():
            uninterrupted(self._remove_folder)
        else:
            remove_file(self.hidden)

    def _swap(self) -> None:
        old = self._target.rename(self._beside())
        try:
            self.hidden.rename(self._target)
        except OSError:
            old.rename(self._target)
            raise
        if old.is_dir():
            shutil.rmtree(old, ignore_errors=True)
        else:
            remove_file(old)

    def _remove_folder(self) -> None:
        with suppress(OSError):  # It is moved first, so that other writers see it go all at once.
            shutil.rmtree(self.hidden.rename(self._beside()), ignore_errors=True)

    def _beside(self) -> Path:
        return self._target.with_name(f".tilert-{secrets.token_hex(8)}.part")


def remove_file(path: Path) -> None:
    """Removes a file if it is there. On Windows, a mapped one goes once it is no longer mapped."""
    try:
        path.unlink(missing_ok=True)
    except PermissionError:
        if sys.platform != "win32":
            raise
        os.close(os.open(path, os.O_RDONLY | os.O_TEMPORARY))


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block succeeds, and is removed if not."""
    replacement = Replacement(path)
    try:
        with replacement.hidden.open("xb") as file:
            yield file
        replacement.finish()
        replacement.publish()
    finally:
        replacement.discard()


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
