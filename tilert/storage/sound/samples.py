"""The rate and the sample type of a result, and its samples as libsndfile takes them."""

import os
from fractions import Fraction
from math import isclose
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilert.dtypes import FLOAT64, INT16, INT32, DType, kind, type_name
from tilert.errors import InputError
from tilert.region import Array
from tilert.storage.faults import imported
from tilert.storage.metadata import Metadata

CHUNK_SAMPLES = 1 << 17
"""The samples in a chunk, over all channels. Decoding them takes far longer than finding them."""
SAMPLE_BYTES = {
    **dict.fromkeys(("PCM_S8", "PCM_U8", "ULAW", "ALAW"), 1),
    "PCM_16": 2,
    "PCM_24": 3,
    "PCM_32": 4,
    "FLOAT": 4,
    "DOUBLE": 8,
}
"""The subtypes that store each sample by itself, so that any frame can be found exactly."""
_DECODED = {"ALAC_20": "PCM_24", "ALAC_24": "PCM_24", "ALAC_32": "PCM_32", "DWVW_24": "PCM_24"}
"""The compressed subtypes that have more than 16 bits."""
_NEAREST = {
    "WAV": {"PCM_S8": "PCM_U8"},
    "FLAC": {
        "PCM_U8": "PCM_S8",
        "ULAW": "PCM_16",
        "ALAW": "PCM_16",
        **dict.fromkeys(("PCM_32", "FLOAT", "DOUBLE"), "PCM_24"),
    },
}
"""What stands in for the subtypes that a format lacks."""
_SECONDS = {"second": 1, "millisecond": 1e-3, "microsecond": 1e-6, "nanosecond": 1e-9}


class SoundHeader(NamedTuple):
    """A source's header, as `Metadata.header`."""

    rate: int
    """In frames a second."""
    subtype: str
    """libsndfile's name for the type of the samples, such as "PCM_16"."""


class Damage(NamedTuple):
    """What storing some samples did to them."""

    is_clipped: bool = False
    has_nan: bool = False


def import_soundfile() -> Any:
    try:
        return imported("soundfile", "sound", "sound")
    except OSError as error:
        raise InputError(f"sound needs the system's libsndfile: {error}") from None


def native_name(place: Any) -> Any:
    """soundfile cannot encode a name that is not valid text, so it is given the bytes."""
    return os.fsencode(place) if isinstance(place, Path) and os.name == "posix" else place


def chunk_frames(frames: int, channels: int) -> int:
    return max(min(frames, CHUNK_SAMPLES // channels), 1)


def rate_of(metadata: Metadata) -> int:
    """The frames a second of a result."""
    spacing, step = metadata.spacings.get("t"), metadata.grid("t").step
    if isinstance(metadata.header, SoundHeader):
        given = Fraction(metadata.header.rate)
        is_whole = (given / step).denominator == 1
    elif spacing and spacing.unit in _SECONDS and spacing.size > 0:
        given = 1 / Fraction(spacing.size * _SECONDS[spacing.unit])
        is_whole = isclose(given / step, round(given / step), rel_tol=1e-6)
    else:
        raise InputError(
            "a sound file needs a sample rate, which only a source such as a WAV file can give; "
            "use .npy"
        )
    if not is_whole or given / step >= 2**31:
        raise InputError(
            f"a sound file needs a whole sample rate, but the source has {float(given):.9g} Hz "
            f"and the result {1 / step} times that, which is {float(given / step):.9g} Hz; use .npy"
        )
    return round(given / step)


def subtype_of(metadata: Metadata, dtype: DType, container: str) -> str:
    """The subtype of a result in "WAV" or "FLAC". A lossy source's is 16-bit PCM."""
    if dtype == INT32 and container == "FLAC":
        raise InputError("FLAC has at most 24 bits, and cannot hold int32; use .wav")
    if dtype in (INT16, INT32):
        return f"PCM_{8 * dtype.itemsize}"
    if kind(dtype) != "f":
        raise InputError(f"sound is floats, int16 or int32, not {type_name(dtype)}; use .npy")
    if not isinstance(source := metadata.header, SoundHeader):
        subtype = "DOUBLE" if dtype == FLOAT64 else "FLOAT"
    elif (subtype := source.subtype) not in SAMPLE_BYTES:
        subtype = _DECODED.get(subtype, "PCM_16")
    return _NEAREST[container].get(subtype, subtype)


def stored(samples: Array, subtype: str) -> tuple[Array, Damage]:
    """Samples in a type that libsndfile stores as `subtype` without any rounding of its own.

    It reads a 16-bit n as n / 32768, but would write a float as that times 32767. So floats are
    rounded here, and given as integers with their bits at the top: 0.5 as "PCM_24" is 2**22 << 8.
    """
    if kind(samples.dtype) != "f":
        return samples, Damage()
    values = samples.astype(np.float64)
    is_nan = np.isnan(values)
    values[is_nan] = 0
    damage = Damage(bool((np.abs(values) > 1).any()), bool(is_nan.any()))
    np.clip(values, -1, 1, out=values)
    if subtype in ("FLOAT", "DOUBLE"):
        return values, damage
    bits = 16 if subtype in ("ULAW", "ALAW") else 8 * SAMPLE_BYTES[subtype]
    full, carrier = 2 ** (bits - 1), INT16 if bits <= 16 else INT32
    levels: Array = np.minimum(np.rint(values * full), full - 1).astype(carrier)
    return levels << (8 * carrier.itemsize - bits), damage
