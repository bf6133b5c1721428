"""Whole jobs of programs that were written for ONNX Runtime. Nothing here knows of tilert.

    python -m bench.client_jobs NAME RESULTS.npz
    python -m tilert.ort -m bench.client_jobs NAME RESULTS.npz

A job is a function that loads its client, makes one call on an input that the work does not have,
and returns the work: a function that gives the outputs to compare. The work is timed twice: when
its shapes are new, and again. `prepare` must have been called for the job before.
"""

import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from bench.rounds import pause

Work = Callable[[], list[np.ndarray]]

FOLDER = Path(os.environ.get("TILERT_EXPORTS", Path(__file__).parent / "out" / "models"))
DECODER = FOLDER / "distilgpt2"
SPEECH = FOLDER / "speech.npy"
EMBEDDER = "Xenova/all-MiniLM-L6-v2"
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
RATE = 16_000
"""The samples in a second of the speech that the voice detectors hear."""
PAGE_LINES = 24

SENTENCES = (
    "The harbour was quiet when the first ferry left.",
    "Nobody had counted the boxes.",
    "A cold wind came down from the hills and rattled every shutter in the street.",
    "She asked for tea.",
    "By noon the market had sold out of plums, and the baker closed his stall early.",
    "Two cyclists waited under the bridge for the rain to stop.",
    "The last train was late again.",
    "In the evening they lit the lamps, pulled the boats ashore and walked home.",
)


class Job(NamedTuple):
    start: Callable[[], Work]
    tolerance: float
    """The largest `bench.engines.difference` that still counts as the same answer."""
    prepare: Callable[[], object] | None = None
    """Downloads or makes the job's files. It runs on the real ONNX Runtime."""


def generation(use_io_binding: bool) -> Work:
    """64 tokens after each of two prompts."""
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    model = ORTModelForCausalLM.from_pretrained(DECODER, use_io_binding=use_io_binding)
    tokenizer = AutoTokenizer.from_pretrained(DECODER)

    def generate(prompt: str, tokens: int) -> np.ndarray:
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        inputs = tokenizer(prompt, return_tensors="pt")
        return model.generate(**inputs, **lengths, pad_token_id=tokenizer.eos_token_id).numpy()

    generate(SENTENCES[7], 8)
    return lambda: [generate(prompt, 64) for prompt in (SENTENCES[0], SENTENCES[2])]


def embedding() -> Work:
    """256 documents of one to four sentences in batches, then 32 queries one by one."""
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    source, file = ModelSource(hf=EMBEDDER), "onnx/model.onnx"
    TextEmbedding.add_custom_model(EMBEDDER, PoolingType.MEAN, True, source, 384, file)
    model = TextEmbedding(EMBEDDER, specific_model_path=str(_embedder_folder()))
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(SENTENCES, 1 + number % 4)) for number in range(288)]
    list(model.embed(["Is the ferry on time?", "No.", "It has been late all week."]))

    def work() -> list[np.ndarray]:
        queries = [vector for text in texts[256:] for vector in model.query_embed(text)]
        return [np.stack(list(model.embed(texts[:256]))), np.stack(queries)]

    return work


def speaking(noise: float | None) -> Work:
    """Eight sentences. Without noise the sound can be compared; None is the voice's own noise."""
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(_voice_file())
    settings = SynthesisConfig(noise_scale=noise, noise_w_scale=noise)

    def speak(text: str) -> np.ndarray:
        return np.concatenate([x.audio_float_array for x in voice.synthesize(text, settings)])

    speak("Good morning to all of you.")
    return lambda: list(map(speak, SENTENCES))


def whisper_vad() -> Work:
    """Four recordings, of half a minute to five minutes."""
    from faster_whisper.vad import VadOptions, get_speech_timestamps

    speech, options = np.load(SPEECH), VadOptions(min_silence_duration_ms=300)
    recordings = [np.tile(speech, times) for times in (1, 8, 2, 5)]
    get_speech_timestamps(speech[: 5 * RATE], options)
    return lambda: [_spans(get_speech_timestamps(x, options)) for x in recordings]


def silero_vad() -> Work:
    """A recording of half a minute, at a call for every 32 ms."""
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, speech = load_silero_vad(onnx=True), torch.from_numpy(np.load(SPEECH))
    get_speech_timestamps(speech[:RATE], model)
    return lambda: [_spans(get_speech_timestamps(speech, model))]


def reading() -> Work:
    """A page of 24 lines: the text, and each line's box."""
    from rapidocr_onnxruntime import RapidOCR

    reader, page = RapidOCR(), _page(page_lines())
    reader(_page(["Tiles across workers", "Invoice 2041: 37.50 EUR", "The quick brown fox"]))

    def work() -> list[np.ndarray]:
        boxes, texts, _ = zip(*reader(page)[0], strict=True)
        return [np.array(texts), np.array(boxes)]

    return work


def page_lines() -> list[str]:
    words = " ".join(SENTENCES * 2).split()
    return [" ".join(words[6 * row : 6 * row + 3 + row % 7]) for row in range(PAGE_LINES)]


def resampled(sound: np.ndarray) -> np.ndarray:
    """From the voice's 22,050 samples a second to RATE."""
    places = np.arange(0, len(sound), 22_050 / RATE)
    return np.interp(places, np.arange(len(sound)), sound).astype(np.float32)


def _page(lines: list[str]) -> np.ndarray:
    from PIL import Image, ImageDraw

    sheet = Image.new("RGB", (1000, 80 + 52 * len(lines)), "white")
    text = "\n".join(lines)
    ImageDraw.Draw(sheet).multiline_text((40, 40), text, "black", font_size=28, spacing=24)
    return np.asarray(sheet)


def _spans(timestamps: list[dict[str, Any]]) -> np.ndarray:
    return np.array([(span["start"], span["end"]) for span in timestamps], np.int64)


def _embedder_folder() -> Path:
    from huggingface_hub import hf_hub_download

    names = "config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
    paths = [hf_hub_download(EMBEDDER, name) for name in (*names, "onnx/model.onnx")]
    return Path(paths[0]).parent


def _voice_file() -> str:
    from huggingface_hub import hf_hub_download

    repository, name = VOICE
    hf_hub_download(repository, f"{name}.json")
    return hf_hub_download(repository, name)


def _export_decoder() -> None:
    if not DECODER.exists():
        from optimum.exporters.onnx import main_export

        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
            output, task = Path(folder, "model"), "text-generation-with-past"
            main_export("distilbert/distilgpt2", output, task=task, do_validation=False)
            output.rename(DECODER)


def _record_speech() -> None:
    """The sentences, each followed by a second of silence."""
    if not SPEECH.exists():
        silence = np.zeros(RATE, np.float32)
        parts = [part for sound in speaking(0)() for part in (resampled(sound), silence)]
        FOLDER.mkdir(parents=True, exist_ok=True)
        np.save(SPEECH, np.concatenate(parts))


JOBS = {
    "optimum": Job(partial(generation, False), 0, _export_decoder),
    "optimum_io_binding": Job(partial(generation, True), 0, _export_decoder),
    "fastembed": Job(embedding, 1e-4, _embedder_folder),
    "piper": Job(partial(speaking, 0), 1e-2, _voice_file),
    "faster_whisper_vad": Job(whisper_vad, 0, _record_speech),
    "silero_vad": Job(silero_vad, 0, _record_speech),
    "rapidocr": Job(reading, 0),
}


def main(name: str, results: str) -> None:
    """Saves the outputs of the first pass, the seconds of both, and who played ONNX Runtime."""
    work, seconds, outputs = JOBS[name].start(), [], []
    for _ in range(2):
        pause()
        start = perf_counter()
        outputs.append(work())
        seconds.append(perf_counter() - start)
    np.savez(results, *outputs[0], seconds=seconds, engine=sys.modules["onnxruntime"].__name__)


if __name__ == "__main__":
    main(*sys.argv[1:])
