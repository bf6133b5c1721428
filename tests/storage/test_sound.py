import pickle
import sys
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import soundfile

from tilert import InputError, storage
from tilert.storage import sound
from tilert.storage.chunked import chunks_under
from tilert.storage.metadata import Grid, Metadata, Spacing
from tilert.storage.sound import samples, writing
from tilert.storage.sound.samples import SoundHeader

NOISE = np.random.default_rng(0).uniform(-1, 1, (5001, 2))
NOISE[:2] = [[-1], [1]]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(samples, "CHUNK_SAMPLES", 2000)


def of_sound(axes="t", subtype="PCM_16", rate=8000, **fields):
    return Metadata(axes, header=SoundHeader(rate, subtype), **fields)


def written(path, cells, metadata):
    with storage.Writer() as writer:
        writer.slot(path, "y", cells.shape, cells.dtype, metadata).write_from(cells)
        writer.publish()
    return soundfile.info(path)


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize(
    ("suffix", "settings", "is_portable"),
    [
        *((suffix, {}, True) for suffix in (".wav", ".flac", ".aiff", ".w64", ".au", ".caf")),
        (".wav", {"subtype": "DOUBLE"}, True),
        (".wav", {"subtype": "IMA_ADPCM"}, False),
        (".ogg", {}, False),
        (".opus", {"format": "OGG", "subtype": "OPUS"}, False),
        (".mp3", {}, False),
    ],
)
def test_cells_are_those_of_soundfile(tmp_path, suffix, settings, is_portable, channels):
    soundfile.write(path := tmp_path / f"x{suffix}", NOISE[:, :channels] / 2, 16000, **settings)
    cells, metadata, _ = storage.describe(path)
    with soundfile.SoundFile(path) as file:
        expected = file.read(file.frames, "float64" if file.subtype == "DOUBLE" else "float32")
        assert metadata.header == (16000, file.subtype)
    np.testing.assert_array_equal(np.asarray(cells), expected, strict=True)
    assert (metadata.axes, metadata.spacings) == ("tc"[:channels], {"t": (1 / 16000, "second", 0)})
    assert hasattr(cells, "array") == is_portable
    if is_portable:
        box = (slice(4321, 4999), slice(1, 2))[:channels]
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(cells.array))[box], expected[box])


@pytest.mark.parametrize("suffix", [".wav", ".flac", ".aiff", ".rf64", ".w64", ".ogg", ".mp3"])
def test_a_cut_off_or_false_file_is_an_input_error(tmp_path, suffix):
    soundfile.write(path := tmp_path / f"x{suffix}", np.tile(NOISE, (4, 1)) / 2, 16000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(InputError, match="damaged or cut off"):
        np.asarray(storage.read(path))
    path.write_text("<html>")
    with pytest.raises(InputError, match="no sound that libsndfile reads"):
        storage.read(path)


@pytest.mark.parametrize(
    ("suffix", "start", "unknown"), [(".wav", 40, b"\xff" * 4), (".flac", 22, bytes(4))]
)
def test_a_file_from_a_pipe_need_not_state_its_length(tmp_path, suffix, start, unknown):
    soundfile.write(path := tmp_path / f"x{suffix}", NOISE, 8000)
    expected, data = soundfile.read(path, dtype="float32")[0], path.read_bytes()
    path.write_bytes(data[:start] + unknown + data[start + 4 :])
    np.testing.assert_array_equal(storage.read(path), expected)


def test_an_mp3_may_start_with_a_tag_and_padding(tmp_path):
    soundfile.write(path := tmp_path / "x.mp3", NOISE / 2, 44100)
    path.write_bytes(b"ID3\3\0\0\0\0\x01\0" + bytes(300) + path.read_bytes())
    assert np.asarray(storage.read(path)).shape == NOISE.shape


def test_an_mp3_without_a_length_is_read_whole_or_refused(tmp_path):
    def without_length(cells):
        soundfile.write(path := tmp_path / "x.mp3", cells, 44100)
        data = path.read_bytes()
        path.write_bytes(data[data.index(b"\xff\xfb", 4) :])
        return np.asarray(storage.read(path))

    loud, quiet = np.tile(NOISE[:, 0] / 2, 20), np.zeros(400_000)
    assert len(without_length(np.r_[quiet[:5000], loud[:5000]])) >= 10000
    with pytest.raises(InputError, match="would stop early"):
        without_length(np.r_[loud[:5000], quiet, loud])


@pytest.mark.parametrize(
    ("subtype", "suffix", "kept"),
    [
        *(
            (x, ".wav", x)
            for x in ("PCM_U8", "PCM_16", "PCM_24", "FLOAT", "DOUBLE", "ULAW", "ALAW")
        ),
        *((x, ".flac", x) for x in ("PCM_16", "PCM_24")),
        ("PCM_U8", ".flac", "PCM_S8"),
        ("ULAW", ".flac", "PCM_16"),
        ("IMA_ADPCM", ".wav", "PCM_16"),
    ],
)
def test_a_copy_has_the_very_same_samples(tmp_path, subtype, suffix, kept):
    soundfile.write(source := tmp_path / "x.wav", NOISE[:, 0], 8000, subtype)
    cells, metadata, _ = storage.describe(source)
    info = written(path := tmp_path / f"y{suffix}", np.asarray(cells), metadata)
    assert (info.subtype, info.samplerate) == (kept, 8000)
    assert "PEAK" not in info.extra_info
    assert "should" not in info.extra_info.replace("should be an even", "")
    np.testing.assert_array_equal(soundfile.read(path)[0], soundfile.read(source)[0])


@pytest.mark.parametrize(
    ("suffix", "subtype"),
    [(".flac", "FLOAT"), *((".wav", x) for x in ("PCM_U8", "PCM_16", "PCM_32", "ULAW", "FLOAT"))],
)
def test_loud_samples_are_clipped_and_nan_is_silence_with_warnings(tmp_path, suffix, subtype):
    cells = np.array([1.5, -1.5, np.inf, -np.inf, np.nan, 0.5], np.float32)
    with pytest.warns(RuntimeWarning, match="clipped"), pytest.warns(RuntimeWarning, match="NaN"):
        written(path := tmp_path / f"y{suffix}", cells, of_sound(subtype=subtype))
    np.testing.assert_allclose(soundfile.read(path)[0], [1, -1, 1, -1, 0, 0.5], atol=0.02)


@pytest.mark.parametrize(("suffix", "bits"), [(".wav", 16), (".wav", 32), (".flac", 16)])
def test_integers_are_stored_as_they_are(tmp_path, suffix, bits):
    cells = (NOISE * (2 ** (bits - 1) - 1)).astype(f"int{bits}")
    info = written(path := tmp_path / f"y{suffix}", cells, of_sound("tc", "FLOAT"))
    assert info.subtype == f"PCM_{bits}"
    np.testing.assert_array_equal(soundfile.read(path, dtype=cells.dtype.name)[0], cells)


@pytest.mark.parametrize(("largest", "container"), [(2**31, "WAV"), (1000, "RF64")])
def test_pickled_copies_write_a_wav_in_any_order(tmp_path, monkeypatch, largest, container):
    monkeypatch.setattr(writing, "LARGEST_WAV_BYTES", largest)
    path, metadata = tmp_path / "y.wav", of_sound("tb", "DOUBLE")
    with storage.Writer() as writer:
        array = writer.slot(path, "y", NOISE.shape, NOISE.dtype, metadata).array
        assert array.is_portable
        assert array.chunks == sound.writer(path, metadata).chunks("y", NOISE.shape, NOISE.dtype)
        whole = tuple(slice(0, size) for size in array.shape)
        for _, box in reversed(list(chunks_under(whole, array.chunks, array.shape))):
            pickle.loads(pickle.dumps(array))[box] = NOISE[box]
        writer.publish()
    assert soundfile.info(path).format == container
    np.testing.assert_array_equal(storage.read(path), NOISE)


def test_the_rate_follows_the_grid(tmp_path):
    path, finer = tmp_path / "y.wav", {"t": Grid(step=Fraction(1, 3))}
    assert written(path, NOISE, of_sound("tc", grids=finer)).samplerate == 24000
    timed = Metadata("tc", spacings={"t": Spacing(1 / 44.1, "millisecond")})
    assert written(path, NOISE, timed).samplerate == 44100
    assert written(path, NOISE[None], replace(timed, axes="")).channels == 2


@pytest.mark.parametrize(
    ("name", "cells", "metadata", "message"),
    [
        ("y.wav", NOISE, Metadata(), "needs a sample rate"),
        ("y.wav", NOISE, of_sound("tc", grids={"t": Grid(step=Fraction(3))}), "2666.66667 Hz"),
        ("y.wav", NOISE.T, of_sound(""), r"holds \(frames"),
        ("y.wav", NOISE > 0, of_sound("tc"), "not bool"),
        ("y.flac", NOISE.astype(np.int32), of_sound("tc"), "at most 24 bits"),
        ("y.flac", np.zeros((20, 9)), of_sound("tc"), "1 to 8 channels"),
        ("y.flac", NOISE, of_sound("tc", rate=2_000_000), "cannot have a rate"),
        ("y.mp3", NOISE, of_sound("tc"), "only read"),
    ],
)
def test_what_cannot_be_written_is_refused_before_the_work(
    tmp_path, name, cells, metadata, message
):
    with pytest.raises(InputError, match=message), storage.Writer() as writer:
        writer.slot(tmp_path / name, "y", cells.shape, cells.dtype, metadata)
    assert not list(tmp_path.iterdir())


def test_time_comes_first_and_a_batch_may_stand_for_channels():
    for shape, order in {(1, 1, 9): "t", (1, 2, 9): "tc", (2, 1, 9): "tb"}.items():
        assert sound.arrange(of_sound("bct"), shape) == order
    for axes, shape in {"bct": (2, 2, 9), "bc": (1, 9)}.items():
        with pytest.raises(InputError, match="sound has an axis of time"):
            sound.arrange(of_sound(axes), shape)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(InputError, match=r"pip install soundfile"):
        sound.writer(tmp_path / "y.wav", Metadata())
