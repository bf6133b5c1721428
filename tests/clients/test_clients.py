"""Real programs give the same results on tilert as on ONNX Runtime. See `make test-clients`."""

from difflib import SequenceMatcher

import numpy as np
import pytest

from bench import client_jobs
from bench.clients import prepare, run_job
from bench.contest import check
from bench.engines import ONNX_RUNTIME, TILERT
from tests.hosts.programs import start

pytestmark = pytest.mark.timeout(1800)

SPEAK = """
import sys, numpy, tilert.ort
tilert.ort.install()
from bench.client_jobs import speaking
work = speaking(None)
numpy.savez(sys.argv[1], *work(), work()[0])
"""


def has_many_tokens(*texts):
    return all(text.shape[1] > 64 and len(np.unique(text)) > 10 for text in texts)


def has_distinct_vectors(documents, queries):
    has_shapes = (documents.shape, queries.shape) == ((256, 384), (32, 384))
    return has_shapes and (queries @ documents.T).min() < 0.5 < (queries @ documents.T).max()


def is_loud(*sounds):
    return len(sounds) == len(client_jobs.SENTENCES) and all(x.std() > 0.02 for x in sounds)


def has_every_sentence(spans, *_):
    return len(spans) >= len(client_jobs.SENTENCES)


def has_the_pages_text(texts, _):
    read, written = ("".join(x).replace(" ", "") for x in (texts, client_jobs.page_lines()))
    return SequenceMatcher(None, read, written, autojunk=False).ratio() > 0.95


IS_MEANINGFUL = {
    "optimum": has_many_tokens,
    "optimum_io_binding": has_many_tokens,
    "fastembed": has_distinct_vectors,
    "piper": is_loud,
    "faster_whisper_vad": has_every_sentence,
    "silero_vad": has_every_sentence,
    "rapidocr": has_the_pages_text,
}
"""For each job, a test of its outputs. Two engines that both gave nothing would agree too."""


@pytest.mark.parametrize("name", client_jobs.JOBS)
def test_a_client_gives_the_same_results(name):
    prepare(name)
    ours, theirs = (run_job(name, engine).outputs for engine in (TILERT, ONNX_RUNTIME))
    check(TILERT, ours, theirs, client_jobs.JOBS[name].tolerance)
    assert IS_MEANINGFUL[name](*ours)


def test_piper_speaks_with_its_own_noise_and_never_twice_alike(tmp_path):
    from faster_whisper.vad import get_speech_timestamps

    with start("-c", SPEAK, tmp_path / "sounds.npz") as process:
        errors = process.communicate()[1]
    assert process.returncode == 0, errors
    with np.load(tmp_path / "sounds.npz") as saved:
        *sounds, again = saved.values()
    assert not np.array_equal(sounds[0], again)
    for sound, plain in zip(sounds, client_jobs.speaking(0)(), strict=True):
        assert 0.7 < len(sound) / len(plain) < 1.4
        heard = client_jobs.resampled(sound)
        assert sum(x["end"] - x["start"] for x in get_speech_timestamps(heard)) > 0.8 * len(heard)
