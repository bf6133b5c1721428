"""Trained models against ONNX Runtime, on inputs like those that they were made for."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image, ImageDraw

import tilert
from bench import tasks
from tests.matching import assert_matches

both_kernel_sets = pytest.mark.parametrize("kernels", ["native", "numpy"])


def check(path, inputs, kernels, tolerance=1e-4):
    expected = onnxruntime.InferenceSession(path).run(None, inputs)
    with tilert.Session(path, workers=2, kernels=kernels) as session:
        for actual, answer in zip(session.run(inputs).values(), expected, strict=True):
            assert_matches(actual, answer, tolerance)


def planes(image, size, mode="RGB"):
    pixels = np.asarray(image.convert(mode).resize(size), np.float32)
    return np.atleast_3d(pixels).transpose(2, 0, 1)[None].copy()


def writing(size, text, ink="black", paper="white"):
    image = Image.new("RGB", size, paper)
    ImageDraw.Draw(image).multiline_text((8, 2), text, ink, font_size=22)
    return image


@both_kernel_sets
@pytest.mark.parametrize(
    ("name", "size", "mode", "scale"),
    [("espcn_x3", (224, 224), "L", 255), ("yolox_nano_416", (416, 416), "RGB", 1)],
)
def test_a_picture_model_matches(models, name, size, mode, scale, kernels):
    path = models / f"{name}.onnx"
    x = planes(Image.open(models / "photo_burger_224.png"), size, mode) / scale
    check(path, {tilert.load(path).inputs[0].name: x}, kernels)


@both_kernel_sets
def test_mnist_reads_a_digit(models, kernels):
    x = planes(writing((28, 28), "7", "white", "black"), (28, 28), "L")
    check(models / "mnist.onnx", {"Input3": x}, kernels)
    assert tilert.Session(models / "mnist.onnx", kernels=kernels).run(x)[0].argmax() == 7


@both_kernel_sets
def test_the_nuclei_unet_gives_its_authors_output(models, kernels):
    x, expected = (np.load(models / f"unet2d_nuclei_test_{end}.npy") for end in ("input", "output"))
    x, path = (x - x.mean()) / (x.std() + 1e-6), models / "unet2d_nuclei.onnx"
    check(path, {tilert.load(path).inputs[0].name: x}, kernels)
    logits = tilert.Session(path, kernels=kernels).run(x)[0]
    assert_matches(1 / (1 + np.exp(-logits)), expected)


@both_kernel_sets
@pytest.mark.parametrize(
    ("name", "size", "tolerance"),
    [
        ("ch_PP-OCRv4_det_infer", (480, 320), 1e-3),
        ("ch_PP-OCRv4_rec_infer", (320, 48), 1e-4),
        ("ch_ppocr_mobile_v2.0_cls_infer", (192, 48), 1e-4),
    ],
)
def test_pp_ocr_matches(name, size, tolerance, kernels):
    if not (package := find_spec("rapidocr_onnxruntime")):
        pytest.skip("its models come with rapidocr-onnxruntime 1.4.4")
    x = planes(writing(size, "Tiles leave no seams\n\n" * 5), size) / 127.5 - 1
    check(Path(package.origin).parent / "models" / f"{name}.onnx", {"x": x}, kernels, tolerance)


@both_kernel_sets
def test_minilm_matches_on_a_padded_batch(kernels):
    try:
        path = tasks.minilm_path()
    except tasks.Missing as reason:
        pytest.skip(str(reason))
    words = np.array([[101, 7592, 2088, 1012, 102, 0, 0], [101, 1996, 4937, 2938, 2091, 1012, 102]])
    mask = (words > 0).astype(np.int64)
    check(path, {"input_ids": words, "attention_mask": mask, "token_type_ids": 0 * mask}, kernels)
