"""Whole jobs in which hardly any shape occurs twice: sentences, lines of text, and generation.

A job is a function that takes an engine's `run`. It makes three calls to warm up, on shapes that
the work does not have, and returns the work: a function that gives the outputs to compare.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from bench import tasks
from bench.contest import VaryingTask
from bench.engines import Inputs, Run, open_onnx_runtime
from bench.tasks import SEEDED_TOLERANCE, TRAINED_TOLERANCE

Work = Callable[[], list[np.ndarray]]

WHISPER_PROMPT = (50258, 50259, 50359, 50363)
"""The start of a transcript, English, to transcribe, and no timestamps."""


def minilm() -> VaryingTask:
    job = partial(_one_by_one, tasks.tokens, (201, 202, 203), _shuffled(range(5, 201), 100))
    return VaryingTask(tasks.minilm_path(), job, TRAINED_TOLERANCE)


def text_recogniser() -> VaryingTask:
    job = partial(_one_by_one, _line, (150, 500, 970), _shuffled(range(160, 961, 3), 60))
    return VaryingTask(tasks.rapidocr_path("ch_PP-OCRv4_rec_infer.onnx"), job, TRAINED_TOLERANCE)


def lstm() -> VaryingTask:
    job = partial(_one_by_one, _steps, (997, 998, 999), _shuffled(range(1000, 2001), 60))
    return VaryingTask(tasks.trained_path("exported/lstm.onnx"), job, SEEDED_TOLERANCE)


def piper() -> VaryingTask:
    """Its two random operators are made to give zeros, for every engine."""
    import onnx

    model = onnx.load(tasks.exported_path("piper/en_US-ljspeech-medium.onnx"))
    for node in (node for node in model.graph.node if node.op_type == "RandomNormalLike"):
        node.CopyFrom(onnx.helper.make_node("Sub", [node.input[0]] * 2, node.output, node.name))
    job = partial(_one_by_one, _phonemes, (17, 19, 61), _shuffled(range(21, 161, 6), 20))
    return VaryingTask(tasks.saved(model), job, TRAINED_TOLERANCE)


def generation(name: str, prompt: int, tokens: int) -> VaryingTask:
    """A prompt's pass and the steps after it."""
    path = tasks.exported_path(f"{name}/model.onnx")
    return VaryingTask(
        path, partial(_generate, _empty_cache(path), prompt, tokens), TRAINED_TOLERANCE
    )


def quantised_generation(name: str, kind: str, prompt: int, tokens: int) -> VaryingTask:
    """Each engine is fed the float original's tokens, or their texts would soon part."""
    original = generation(name, prompt, tokens)
    exact = original.warm_up(open_onnx_runtime(original.model, 1))()
    path, text = tasks.exported_path(f"quant/{name}_{kind}.onnx"), [x.argmax() for x in exact]
    job = partial(_generate, _empty_cache(path), prompt, tokens, text=text)
    return VaryingTask(path, job, tasks.FURTHER_THAN_PEER, exact)


def continuation(name: str, context: int, tokens: int) -> VaryingTask:
    """Only steps. The warm-up leaves a cache of `context` tokens."""
    path = tasks.exported_path(f"{name}/model.onnx")
    job = partial(_continue, _empty_cache(path), context, tokens)
    return VaryingTask(path, job, TRAINED_TOLERANCE)


def whisper(tokens: int) -> VaryingTask:
    path = tasks.exported_path("whisper/decoder_model_merged.onnx")
    encode = open_onnx_runtime(tasks.exported_path("whisper/encoder_model.onnx"), 1)
    (heard,) = encode({"input_features": tasks.noise((1, 80, 3000)) - 0.5})
    job = partial(_transcribe, _empty_cache(path), heard, tokens)
    return VaryingTask(path, job, TRAINED_TOLERANCE)


def _one_by_one(
    make: Callable[[int], Inputs], warm_up: tuple[int, ...], sizes: list[int], run: Run
) -> Work:
    for size in warm_up:
        run(make(size))
    feeds = list(map(make, sizes))
    return lambda: [run(feed)[0] for feed in feeds]


def _generate(cache: Inputs, prompt: int, tokens: int, run: Run, text: Sequence[int] = ()) -> Work:
    list(islice(_decode(run, cache, _words(prompt // 2)), 3))
    return lambda: list(islice(_decode(run, cache, _words(prompt), text), tokens))


def _continue(cache: Inputs, context: int, tokens: int, run: Run) -> Work:
    list(islice(steps := _decode(run, cache, _words(context - 2)), 3))
    return lambda: list(islice(steps, tokens))


def _decode(
    run: Run, cache: Inputs, words: np.ndarray, text: Sequence[int] = ()
) -> Iterator[np.ndarray]:
    """Greedy decoding without end. It gives the logits of each new token.

    The tokens of `text`, while they last, take the place of those that it chooses.
    """
    seen, given = 0, iter(text)
    while True:
        positions = np.arange(seen, seen := seen + words.shape[1])[None]
        mask = np.ones((1, seen), np.int64)
        logits, *present = run(
            {"input_ids": words, "attention_mask": mask, "position_ids": positions, **cache}
        )
        cache, words = dict(zip(cache, present, strict=True)), logits[:, -1:].argmax(-1)
        words[0, 0] = next(given, words[0, 0])
        yield logits[0, -1]


def _transcribe(empty: Inputs, heard: np.ndarray, tokens: int, run: Run) -> Work:
    def decode(prompt: tuple[int, ...], count: int) -> list[np.ndarray]:
        cache, words, found = dict(empty), np.array([prompt]), []
        for step in range(count):
            branch = {"encoder_hidden_states": heard, "use_cache_branch": np.array([step > 0])}
            logits, *present = run({"input_ids": words, **branch, **cache})
            # Only the first step computes the keys and values of the sound.
            pairs = zip(cache, present, strict=True)
            cache |= {name: x for name, x in pairs if "decoder" in name or not step}
            words = logits[:, -1:].argmax(-1)
            found.append(logits[0, -1])
        return found

    decode(WHISPER_PROMPT[:2], 3)
    return partial(decode, WHISPER_PROMPT, tokens)


def _empty_cache(path: Path) -> Inputs:
    import tilert

    ports = (x for x in tilert.load(path).inputs if x.name.startswith("past_key_values"))
    return {x.name: np.empty((1, x.shape[1], 0, x.shape[3]), x.dtype) for x in ports}


def _shuffled(sizes: range, count: int) -> list[int]:
    return np.random.default_rng(0).choice(sizes, count, replace=False).tolist()


def _words(count: int) -> np.ndarray:
    return tasks.tokens(count)["input_ids"]


def _steps(count: int) -> Inputs:
    return {"x": tasks.noise((1, count, 64))}


def _line(width: int) -> Inputs:
    return {"x": tasks.page(1024)[:, :, 20:68, :width].copy()}


def _phonemes(count: int) -> Inputs:
    """Piper takes them between a start and an end, with a blank after each."""
    sounds = np.zeros((1, count), np.int64)
    sounds[0, ::2] = np.random.default_rng(count).integers(14, 39, (count + 1) // 2)
    sounds[0, [0, -1]] = 1, 2
    noise_and_pace = np.array([0, 1, 0], np.float32)
    return {"input": sounds, "input_lengths": np.array([count]), "scales": noise_and_pace}
