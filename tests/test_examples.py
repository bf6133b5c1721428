"""The programs in examples/, each run as a user runs it."""

import re
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from bench import tasks
from tests.hosts.programs import start

EXAMPLES = Path(__file__).parents[1] / "examples"


def lines_of(example, *arguments):
    with start(EXAMPLES / example, *arguments) as process:
        output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output.splitlines()


def ranking(lines):
    return [(float(score), text) for score, text in (line.split(maxsplit=1) for line in lines)]


def fetch_or_skip(model, *files):
    try:
        for file in files:
            hf_hub_download(model, file)
    except Exception as error:  # the hub's client has errors of many kinds
        pytest.skip(f"{model} could not be fetched: {error}")


def test_resnet18_sees_the_cheeseburger(models):
    fetch_or_skip("timm/resnet18.a1_in1k", "model.safetensors")
    fetch_or_skip("microsoft/resnet-50", "config.json")
    classes = ranking(lines_of("classify_photo.py", models / "photo_burger_224.png"))
    assert len(classes) == 5
    assert classes[0] == (pytest.approx(0.999, abs=0.001), "cheeseburger")


def test_minilm_finds_the_sentence_that_answers_the_question():
    fetch_or_skip("Xenova/all-MiniLM-L6-v2", "tokenizer.json", "onnx/model.onnx")
    lines = lines_of("embed_sentences.py")
    assert "\n".join(lines) in (EXAMPLES.parent / "README.md").read_text()
    sentences = ranking(lines[1:])
    assert sentences[0] == (pytest.approx(0.422, abs=0.001), "He is eating a cheese sandwich.")
    assert sentences[-1][1] == "Matrix products take most of the time."


def test_the_custom_operator_removes_the_noise_and_leaves_no_seams():
    before, after, differing = (float(x.split(": ")[1]) for x in lines_of("custom_operator.py"))
    assert after < before / 20
    assert differing == 0


def test_dask_computes_a_window_of_the_huge_image():
    whole, window = lines_of("huge_image_on_dask.py")
    assert whole.startswith("edges: (1, 100000, 100000, 1), 40 GB")
    mean = re.fullmatch(r"a window of \(1000, 1000\) .* mean of (.*)", window)[1]
    # Uniform noise has a variance of 1/12, which a filter scales by the sum of its squares.
    across, along = (np.convolve([1, 4, 6, 4, 1], x) / 16 for x in ([1, 2, 1], [-1, 0, 1]))
    assert float(mean) == pytest.approx(np.sum(np.outer(across, along) ** 2) / 12, rel=0.02)


def test_smollm2_answers_a_question():
    try:
        folder = tasks.exported_path("smollm2/model.onnx").parent
    except tasks.Missing as missing:
        pytest.skip(str(missing))
    assert "Paris" in lines_of("generate_text.py", folder, "What is the capital of France?")[0]
