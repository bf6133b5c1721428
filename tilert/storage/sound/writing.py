"""Writes WAV in place, a box at a time, and FLAC from start to end."""

import io
import warnings
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tilert.dtypes import DType
from tilert.errors import InputError
from tilert.region import Array, Shape
from tilert.storage.atomic import Replacement
from tilert.storage.boxes import Box
from tilert.storage.chunked import ChunkSink
from tilert.storage.faults import failing_to
from tilert.storage.format import FormatWriter
from tilert.storage.metadata import Metadata
from tilert.storage.piecewise import Sink
from tilert.storage.sound.samples import (
    SAMPLE_BYTES,
    Damage,
    chunk_frames,
    import_soundfile,
    native_name,
    rate_of,
    stored,
    subtype_of,
)
from tilert.storage.space import claim

LARGEST_WAV_BYTES = 2**32 - 2**16
"""WAV counts its bytes in 32 bits, header included. More samples than this make an RF64 file."""
_MOST_CHANNELS = {"WAV": 1024, "FLAC": 8}


def arrange(metadata: Metadata, shape: Shape) -> str:
    """A batch may stand for the channels, as when a mono model has run on each of them."""
    others = "".join(x for x, n in zip(metadata.axes, shape, strict=True) if x != "t" and n != 1)
    if "t" not in metadata.axes or others not in ("", "c", "b"):
        raise InputError(
            "sound has an axis of time and perhaps one of channels, but the result has "
            f'axes "{metadata.axes}" and shape {shape}; use .npy or .zarr'
        )
    rate_of(metadata)
    return "t" + others


def writer(path: Path, metadata: Metadata) -> FormatWriter:
    name = path.name.lower()
    if not name.endswith((".wav", ".flac")):
        raise InputError(f"{path.suffix} files are only read; write sound as .wav or .flac")
    import_soundfile()
    return (WavWriter if name.endswith(".wav") else FlacWriter)(path, metadata)


class _Layout(NamedTuple):
    """A result as sound. The axes before that of time have size 1, and the channels follow it."""

    shape: Shape
    time_axis: int
    rate: int
    subtype: str

    @classmethod
    def of(cls, metadata: Metadata, shape: Shape, dtype: DType, container: str) -> "_Layout":
        """Without named axes, time is the first that is longer than 1, and must be the longest."""
        rate, subtype = rate_of(metadata), subtype_of(metadata, dtype, container)
        axis = (
            metadata.axes.find("t") if metadata.axes else shape.index(max(shape)) if shape else -1
        )
        layout, most = cls(shape, axis, rate, subtype), _MOST_CHANNELS[container]
        if axis < 0 or prod(shape[:axis]) != 1 or not all(shape) or layout.channels > most:
            raise InputError(f"{container} holds (frames, 1 to {most} channels), not {shape}")
        return layout

    @property
    def frames(self) -> int:
        return self.shape[self.time_axis]

    @property
    def channels(self) -> int:
        return prod(self.shape[self.time_axis + 1 :])

    @property
    def frame_bytes(self) -> int:
        return self.channels * SAMPLE_BYTES[self.subtype]

    @property
    def chunks(self) -> Shape:
        before, after = self.shape[: self.time_axis], self.shape[self.time_axis + 1 :]
        return *before, chunk_frames(self.frames, self.channels), *after

    def opened(self, file: Any, container: str, endian: str | None = None) -> Any:
        """A SoundFile that writes to a path or a stream."""
        settings = self.rate, self.channels, self.subtype, endian, container
        return import_soundfile().SoundFile(native_name(file), "w", *settings)


@dataclass(frozen=True)
class WavSamples:
    """A portable chunked array that writes the samples of a WAV file.

    Until the file is finished, a byte for each field of Damage follows its end. Any process that
    does such damage sets that byte, which is how the caller learns of it.
    """

    path: Path
    layout: _Layout
    dtype: DType
    start: int
    """The bytes before the first sample."""
    end: int
    """The bytes of the finished file."""

    is_portable: ClassVar[bool] = True

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def chunks(self) -> Shape:
        return self.layout.chunks

    def __setitem__(self, box: Box, cells: Array) -> None:
        layout = self.layout
        first, stop, _ = box[layout.time_axis].indices(layout.frames)
        frames = np.asarray(cells, self.dtype).reshape(stop - first, layout.channels)
        step = self.chunks[layout.time_axis]
        with self.path.open("r+b") as file:
            for at in range(0, len(frames), step):
                samples, damage = stored(frames[at : at + step], layout.subtype)
                with layout.opened(encoded := io.BytesIO(), "RAW", "LITTLE") as encoder:
                    encoder.write(samples)
                file.seek(self.start + (first + at) * layout.frame_bytes)
                file.write(encoded.getbuffer())
                for flag in np.flatnonzero(damage):
                    file.seek(self.end + int(flag))
                    file.write(b"\1")


class WavWriter(FormatWriter):
    def chunks(self, name: str, shape: Shape, dtype: DType) -> Shape:
        return _Layout.of(self.metadata, shape, dtype, "WAV").chunks

    def slot(self, name: str, shape: Shape, dtype: DType) -> ChunkSink:
        layout = _Layout.of(self.metadata, shape, dtype, "WAV")
        is_large = layout.frames * layout.frame_bytes > LARGEST_WAV_BYTES
        self.hidden.touch(exist_ok=False)
        with layout.opened(self.hidden, "RF64" if is_large else "WAV") as sound:
            start = self.hidden.stat().st_size
            sound.truncate(layout.frames)
        with self.hidden.open("r+b") as file:
            # libsndfile has noted the peaks of silence. Readers skip a chunk that is called JUNK.
            header = file.read(start).replace(b"PEAK", b"JUNK", 1)
            file.seek(0)
            file.write(header)
        self._end = self.hidden.stat().st_size
        claim(self.hidden, self._end + len(Damage._fields))
        return ChunkSink(WavSamples(self.hidden, layout, dtype, start, self._end), self.path)

    def finish(self) -> None:
        with self.hidden.open("r+b") as file:
            file.seek(self._end)
            damage = Damage(*map(bool, file.read()))
            file.truncate(self._end)
        super().finish()
        _warn_of(damage, self.path)


class FlacWriter(FormatWriter):
    def slot(self, name: str, shape: Shape, dtype: DType) -> Sink:
        layout = _Layout.of(self.metadata, shape, dtype, "FLAC")
        try:  # libsndfile tells which rates it takes only by refusing the others.
            with layout.opened(io.BytesIO(), "FLAC") as trial:
                trial.write(np.zeros((1, layout.channels), np.int16))
        except RuntimeError:
            raise InputError(f"FLAC cannot have a rate of {layout.rate:,} Hz; use .wav") from None
        return _FlacSink(self, layout)


class _FlacSink(Sink):
    def __init__(self, file: Replacement, layout: _Layout) -> None:
        self._file, self._layout = file, layout

    def write_from(self, source: Array) -> None:
        layout, path, damage = self._layout, self._file.path, Damage()
        frames = source.reshape(layout.frames, layout.channels)
        step = layout.chunks[layout.time_axis]
        with failing_to("write", path), layout.opened(self._file.hidden, "FLAC") as sound:
            for at in range(0, layout.frames, step):
                samples, further = stored(self._shown(frames[at : at + step]), layout.subtype)
                sound.write(samples)
                damage = Damage(*map(max, damage, further))
        _warn_of(damage, path)


def _warn_of(damage: Damage, path: Path) -> None:
    if damage.is_clipped:
        warnings.warn(f"samples beyond -1 and 1 were clipped in {path}", RuntimeWarning, 2)
    if damage.has_nan:
        warnings.warn(f"samples that were NaN became 0 in {path}", RuntimeWarning, 2)
