"""Files and folders that appear whole or not at all."""

import os
import secrets
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tilert.dtypes import DType
from tilert.region import Array, Shape
from tilert.storage.interrupts import uninterrupted
from tilert.storage.piecewise import Sink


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
        """The permissions of what it replaces are kept."""
        with suppress(FileNotFoundError):
            shutil.copymode(self._target, self.hidden)
        if self._target.is_dir():
            uninterrupted(self._swap_folders)
        else:
            self.hidden.replace(self._target)

    def discard(self) -> None:
        """Does nothing after `publish`."""
        if self.hidden.is_dir():
            uninterrupted(self._remove_folder)
        else:
            self.hidden.unlink(missing_ok=True)

    def _swap_folders(self) -> None:
        old = self._target.rename(self._beside())
        try:
            self.hidden.rename(self._target)
        except OSError:
            old.rename(self._target)
            raise
        shutil.rmtree(old, ignore_errors=True)

    def _remove_folder(self) -> None:
        with suppress(OSError):  # It is moved first, so that other writers see it go all at once.
            shutil.rmtree(self.hidden.rename(self._beside()), ignore_errors=True)

    def _beside(self) -> Path:
        return self._target.with_name(f".tilert-{secrets.token_hex(8)}.part")


class Draft(Replacement, ABC):
    """One that will hold arrays."""

    @abstractmethod
    def slot(self, name: str, shape: Shape, dtype: DType) -> Array | Sink:
        """Where an array is to be put. Raises if the format cannot hold it."""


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
