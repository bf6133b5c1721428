"""Opens a sound file, as (frames,) if it is mono and as (frames, channels) otherwise."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from tilert.dtypes import FLOAT32, FLOAT64, DType
from tilert.errors import InputError
from tilert.region import Array, Shape
from tilert.storage.boxes import Box
from tilert.storage.chunked import Chunks
from tilert.storage.faults import failing_to
from tilert.storage.metadata import Described, Metadata, Spacing
from tilert.storage.piecewise import Pieces, Source
from tilert.storage.sound.samples import (
    SAMPLE_BYTES,
    SoundHeader,
    chunk_frames,
    import_soundfile,
    native_name,
)

_UNKNOWN_FRAMES = 2**63 - 1
"""libsndfile gives this length for a file that does not state one."""
_SHORTENED = re.compile(r"(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)")
"""libsndfile reads what there is of a file that is cut off, and says so only in its log."""
_PLACEHOLDER_BYTES = re.compile(r"7[ef]0000..|7fff....|800000..|ffffff..|[7f]f{13}..")
"""The sizes, in hexadecimal, that programs state when they write to a pipe and cannot go back."""
_MP3_TAG_BYTES = 1 << 14
"""An MP3 file may have this much padding before its frames, and this many tags after them."""


def read(path: Path, name: str | None) -> Described:
    path.open("rb").close()  # libsndfile would not say why a file cannot be opened.
    with _opened(path) as file:
        _check_log(file.extra_info)
        header, channels = SoundHeader(file.samplerate, file.subtype), file.channels
        is_stated = file.frames != _UNKNOWN_FRAMES and (file.format != "MP3" or _has_length(path))
        frames = file.frames if is_stated else _counted_frames(path)
    shape = (frames,) if channels == 1 else (frames, channels)
    samples = Samples(path.absolute(), shape, FLOAT64 if header.subtype == "DOUBLE" else FLOAT32)
    is_seekable = is_stated and header.subtype in SAMPLE_BYTES
    spacings = {"t": Spacing(1 / header.rate, "second")}
    metadata = Metadata("tc"[: len(shape)], spacings=spacings, header=header)
    return Described(Chunks(samples, path) if is_seekable else _InOrder(samples), metadata)


@dataclass(frozen=True)
class Samples:
    """A portable chunked array over a file in which any frame can be found exactly."""

    path: Path
    shape: Shape
    dtype: DType

    is_portable: ClassVar[bool] = True

    @property
    def chunks(self) -> Shape:
        return chunk_frames(self.shape[0], max(self.shape[1:], default=1)), *self.shape[1:]

    def __getitem__(self, box: Box) -> Array:
        start, stop, _ = box[0].indices(self.shape[0])
        with _opened(self.path) as file:
            if 0 < start < stop:
                file.seek(start)
            return self.next_frames(file, max(stop - start, 0))[:, *box[1:]]

    def next_frames(self, file: Any, count: int) -> Array:
        frames: Array = file.read(count, self.dtype.name)
        if len(frames) < count:
            raise ValueError(f"it has fewer than the {self.shape[0]:,} frames that it states")
        return frames


class _InOrder(Source):
    """The samples of a file in which seeking is inexact, as it is in lossy formats."""

    def __init__(self, samples: Samples) -> None:
        super().__init__(samples.shape, samples.dtype)
        self.path, self._samples = samples.path, samples

    def pieces(self) -> Pieces:
        samples = self._samples
        (frames, *channels), step = samples.shape, samples.chunks[0]
        with failing_to("read", self.path), _opened(samples.path) as file:
            for start in range(0, frames, step):
                stop = min(start + step, frames)
                box = slice(start, stop), *(slice(0, size) for size in channels)
                yield box, samples.next_frames(file, stop - start)


def _opened(place: Path | int) -> Any:
    """A SoundFile for a path or a descriptor, which it will close."""
    soundfile = import_soundfile()
    try:
        file = soundfile.SoundFile(native_name(place))
    except soundfile.LibsndfileError as error:
        raise InputError(f"it is no sound that libsndfile reads ({error.error_string})") from None
    # soundfile seeks after each read of a seekable file, which garbles the samples of MP3.
    file.seekable = lambda: False
    return file


def _check_log(log: str) -> None:
    for stated, found in (map(int, sizes) for sizes in _SHORTENED.findall(log)):
        if stated > found + 1 and not _PLACEHOLDER_BYTES.fullmatch(f"{stated:x}"):
            raise ValueError(f"it has {found:,} of {stated:,} bytes")
    if "Last page lacks an end-of-stream bit" in log:
        raise ValueError("its last page is missing")


def _has_length(path: Path) -> bool:
    """Whether the first frame of an MP3 file states its length. libsndfile guesses if not."""
    with path.open("rb") as file:
        tag = file.read(10)
        size = sum(byte << 7 * at for at, byte in enumerate(reversed(tag[6:])))
        file.seek(10 + size if tag.startswith(b"ID3") else 0)
        return re.search(b"Xing|Info", file.read(_MP3_TAG_BYTES).lstrip(b"\0")[:64]) is not None


def _counted_frames(path: Path) -> int:
    """Decodes a whole file to learn its length.

    libsndfile stops at the length that it has guessed. Its descriptor shows whether that was early.
    """
    with path.open("rb", buffering=0) as stream, _opened(os.dup(stream.fileno())) as file:
        block = np.empty((chunk_frames(file.frames, file.channels), file.channels), np.float32)
        frames = sum(iter(lambda: len(file.read(out=block)), 0))
        if frames == file.frames and path.stat().st_size - stream.tell() > _MP3_TAG_BYTES:
            raise InputError("it states no length, and libsndfile would stop early; convert it")
    return frames
