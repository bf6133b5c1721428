"""Reads the weights that an ONNX model keeps in files beside it.

A large weight is read only when a plan needs it, which may be long after the model was loaded.
No file is held open meanwhile. Instead, each read makes sure that the file is still the one that
was there at load, so that the weights of two exports are never mixed.
"""

import hashlib
import mmap
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx

from tilert.errors import ModelError
from tilert.formats.onnx.locations import own_file
from tilert.ops.base import require
from tilert.region import Array
from tilert.storage.stamps import Stamp
from tilert.storage.stash import borrowed

CLOCK_TICK_SECONDS = 0.02
"""Two writes that are closer than this may give a file the same time of modification. The clock
behind that time advances every 10 ms or less on Linux, and every 16 ms on Windows."""

STASH = f"stash-{secrets.token_hex(16)}"
"""The location of the tensors that `embedded.py` has moved. It is random, so no file names it."""

Fingerprint: TypeAlias = tuple[int, bytes, tuple[int, ...]]
"""How a pickled model recognises a file of its weights: by its size in bytes, its SHA-256 digest
and the numbers of its Stamp."""
Fingerprints: TypeAlias = Mapping[str, Fingerprint]
"""The fingerprint of each file, by the location that the model gives for it."""


class WeightFile:
    """One file of weights, as it was when the model was loaded."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.stamp = Stamp.of(path)
        self._sha256 = b""
        # If the file was written just now, let the clock advance, so that the next write shows.
        if abs(time.time() - self.stamp.modified_ns / 1e9) < CLOCK_TICK_SECONDS:
            time.sleep(CLOCK_TICK_SECONDS)

    def read(self, offset: int, size: int) -> bytes:
        with self._opened() as file:
            file.seek(offset)
            return file.read(size)

    def fingerprint(self) -> Fingerprint:
        """What a pickle keeps of this file. The first call reads all of it, for the digest."""
        if not self._sha256:
            with self._opened() as file:
                sha256 = hashlib.file_digest(file, "sha256").digest()
            self._sha256 = sha256
        return self.stamp.size, self._sha256, tuple(self.stamp)

    def require_same(self, pickled: Fingerprint) -> None:
        """Raises ModelError unless this is the file that was pickled.

        A file that was copied or touched has another stamp, so then its contents decide.
        """
        size, sha256, stamp = pickled
        if self.stamp == stamp:
            self._sha256 = sha256
        require(
            self.stamp.size == size and self.fingerprint()[1] == sha256,
            f"the weights in {self.path} are not those that the model had when it was pickled. "
            "Load the model from its file again.",
        )

    @contextmanager
    def _opened(self) -> Iterator[BufferedReader]:
        """Opens the file, and checks its stamp before and after, as it may be written meanwhile."""
        try:
            self._require_unchanged(Stamp.of(self.path))
            with self.path.open("rb") as file:
                yield file
                self._require_unchanged(Stamp.of(file.fileno()))
        except OSError as error:
            raise ModelError(f"cannot read the weights in {self.path}: {error.strerror}") from error

    def _require_unchanged(self, now: Stamp) -> None:
        change = "been cut off" if now.size < self.stamp.size else "changed"
        require(
            now == self.stamp,
            f"{self.path} has {change} since the model was loaded. Load the model again.",
        )


class ExternalWeights:
    """The files of one model's weights.

    The Models that `with_options` makes share one instance, and so they see the same weights.
    """

    def __init__(
        self,
        model: Path | None,
        pickled: Fingerprints | None = None,
        stash: mmap.mmap | None = None,
    ) -> None:
        """`model` is the path of the ONNX file. `pickled` is what `fingerprints` once gave."""
        self.model = model and model.absolute()
        self.stash = stash
        """The weights that the model's own file embedded, if they were moved to disk."""
        self._pickled = pickled or {}
        self._files: dict[str, WeightFile] = {}
        """The files that tensors have named so far, by the location that the model gives."""

    def locate(self, tensor: onnx.TensorProto, size: int) -> Callable[[], bytes | memoryview]:
        """Checks that the tensor's `size` bytes are there, and returns the way to read them."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, who = entries.get("location", ""), f'"{tensor.name}"'
        if location == STASH and self.stash is not None:
            _require_length(who, int(entries["length"]), size)
            data = np.frombuffer(self.stash, np.uint8, size, int(entries["offset"]))
            return partial(_stashed, data)
        if self.model is None:
            raise ModelError(
                f"{who} is stored in the file {location!r}: load the model by its path"
            )
        try:
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
            file = self._files.get(location) or WeightFile(own_file(self.model, location))
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise ModelError(f"cannot read {who} from {location!r}: {reason}") from None
        if location not in self._files and location in self._pickled:
            file.require_same(self._pickled[location])
        self._files[location] = file
        _require_length(who, length, size)
        is_inside = 0 <= offset <= file.stamp.size - size
        require(is_inside, f"{file.path} is cut off: it does not hold all of {who}")
        return partial(file.read, offset, size)

    def fingerprints(self) -> Fingerprints:
        return {location: file.fingerprint() for location, file in self._files.items()}


def point_to(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    """Makes a tensor external. Its raw data, which this drops, must be at that place."""
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))


def _stashed(data: Array) -> memoryview:
    return borrowed(data).data


def _require_length(who: str, length: int, size: int) -> None:
    require(length == size, f"{who} has {length} bytes, but its shape needs {size}")


def _read(path: Path, offset: int, size: int) -> bytes:
    """A `tilert.Graph` in a pickle of format version 1 names this function to read its weights."""
    return WeightFile(path).read(offset, size)
