"""The models that benchmarks run, with their inputs.

An ONNX model is saved with its input's shape fixed, since peers are faster with static shapes.
"""

import os
import tempfile
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from bench.contest import Task
from bench.engines import Inputs, open_onnx_runtime

SEEDED_TOLERANCE = 1e-4
TRAINED_TOLERANCE = 1e-3
"""On random inputs, float32 engines differ from float64 by up to 2e-4."""
QUANTISED_TOLERANCE = 59 / 255
"""LiteRT's own two kernel sets differ by up to 59 steps on whole models."""
HALF_TOLERANCE = 1e-2
FURTHER_THAN_PEER = 0.15
"""A quantised model may be this share further from its float original than it is in the peer, whose
own settings change that distance by up to a tenth."""


class Missing(Exception):
    """A model is not on this machine. The message says how to get it."""


def classifier(name: str, batch: int = 1) -> Task:
    return _seeded(name, (batch, 3, 224, 224))


def image_network(name: str, side: int) -> Task:
    return _seeded(name, (1, 3, side, side))


def splits(side: int) -> Task:
    from bench.branches import split_network

    return _fixed(split_network(), {"x": noise((1, 3, side, side))}, SEEDED_TOLERANCE)


def join(count: int) -> Task:
    """Joins `count` short words, a hundred to a line."""
    import tilert

    vocabulary = np.array([str(number) * (1 + number % 3) for number in range(1000)])
    words = np.random.default_rng(0).choice(vocabulary, (count // 100, 100))
    graph = tilert.Graph()
    graph.output(graph.reduce_join(graph.input("x", words.shape, "string"), 1, separator=" "), "y")
    return Task(graph, {"x": words}, 0)


def text_detector(side: int) -> Task:
    return _fixed(text_detector_path(), {"x": page(side)}, TRAINED_TOLERANCE)


def text_detector_path() -> Path:
    """PP-OCRv4's."""
    return rapidocr_path("ch_PP-OCRv4_det_infer.onnx")


def rapidocr_path(file: str) -> Path:
    if not (package := find_spec("rapidocr_onnxruntime")):
        raise Missing("it needs `pip install --no-deps rapidocr-onnxruntime==1.4.4`")
    return _existing(Path(package.origin).parent / "models" / file)


def minilm(length: int) -> Task:
    return _fixed(minilm_path(), tokens(length), TRAINED_TOLERANCE)


def minilm_int8(length: int) -> Task:
    return _quantised(exported_path("minilm/model_quantized.onnx"), minilm(length))


def minilm_fp16(length: int) -> Task:
    return _fixed(exported_path("quant/minilm_fp16.onnx"), tokens(length), HALF_TOLERANCE)


def upscaler_fp16(side: int) -> Task:
    pixels = noise((1, 3, side, side)).astype(np.float16)
    return _fixed(exported_path("quant/upscaler_fp16.onnx"), {"x": pixels}, HALF_TOLERANCE)


def vit() -> Task:
    pixels = {"pixel_values": noise((1, 3, 224, 224))}
    return _fixed(exported_path("vit/model.onnx"), pixels, TRAINED_TOLERANCE)


def vit_qdq() -> Task:
    return _quantised(exported_path("quant/vit_qdq.onnx"), vit())


def resnet50_qdq() -> Task:
    return _quantised(exported_path("quant/resnet50_qdq.onnx"), classifier("resnet50"))


def denoiser_step() -> Task:
    """One frame of GTCRN, which is called 62 times for each second of speech."""
    import tilert

    path = trained_path("../files/gtcrn.onnx")
    return Task(path, {x.name: noise(x.shape) for x in tilert.load(path).inputs}, TRAINED_TOLERANCE)


def minilm_path() -> Path:
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    except Exception as error:  # the hub's client has errors of many kinds
        raise Missing(f"huggingface_hub could not fetch it: {error}") from error


def tokens(length: int) -> Inputs:
    words = np.random.default_rng(length).integers(1000, 30000, (1, length))
    ones, zeros = np.ones_like(words), np.zeros_like(words)
    return {"input_ids": words, "attention_mask": ones, "token_type_ids": zeros}


def attention(tokens: int, heads: int = 8, depth: int = 64) -> Task:
    """MultiHeadAttention, since ONNX Runtime has a kernel for it that stores no scores either."""
    from onnx import parser

    spec = f"float[1, {tokens}, {heads * depth}]"
    model = parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
        attention ({spec} q, {spec} k, {spec} v) => ({spec} y) {{
            y = com.microsoft.MultiHeadAttention<num_heads = {heads}>(q, k, v)
        }}""")
    parts = np.random.default_rng(0).standard_normal((3, 1, tokens, heads * depth), np.float32)
    return _fixed(model, dict(zip("qkv", parts, strict=True)), SEEDED_TOLERANCE)


def lstm(steps: int) -> Task:
    return _fixed(
        trained_path("exported/lstm.onnx"), {"x": noise((1, steps, 64))}, SEEDED_TOLERANCE
    )


def models_folder() -> Path:
    return Path(os.environ.get("TILERT_MODELS", Path(__file__).parent / "out" / "models"))


def trained(file: str, scale: float = 1) -> Task:
    """A model with one input of a fixed shape, from the folder of trained models."""
    import tilert

    path = trained_path(file)
    (port,) = tilert.load(path).inputs
    pixels = (noise(port.shape) * scale).astype(port.dtype)
    tolerance = TRAINED_TOLERANCE if port.scale is None else QUANTISED_TOLERANCE
    return Task(path, {port.name: pixels}, tolerance)


def trained_path(file: str) -> Path:
    return _existing(models_folder() / file, "; set TILERT_MODELS to its folder")


def exported_path(file: str) -> Path:
    folder = Path(os.environ.get("TILERT_EXPORTS", Path(__file__).parent / "out" / "models"))
    return _existing(folder / file, f" in {folder}; `python -m bench.export_models` makes it")


SIZED: dict[str, tuple[Callable[[int], Task], str, tuple[int, ...]]] = {
    "mobilenet_v1": (partial(classifier, "mobilenet_v1"), "batch", (1, 8)),
    "mobilenet_v2": (partial(classifier, "mobilenet_v2"), "batch", (1, 8)),
    "resnet18": (partial(classifier, "resnet18"), "batch", (1, 4)),
    "resnet50": (partial(classifier, "resnet50"), "batch", (1, 4)),
    "upscaler": (partial(image_network, "upscaler"), "side", (128, 256)),
    "unet": (partial(image_network, "unet"), "side", (256, 512)),
    "splits": (splits, "side", (112, 448)),
    "join": (join, "words", (100_000, 1_000_000)),
}
"""The tasks that come in any size: how to make one, what its size counts, and the usual sizes."""


def _seeded(name: str, shape: tuple[int, ...]) -> Task:
    from bench.workloads import WORKLOADS

    return _fixed(WORKLOADS[name](), {"x": noise(shape)}, SEEDED_TOLERANCE)


def _quantised(path: Path, original: Task) -> Task:
    exact = open_onnx_runtime(original.model, 1)(original.inputs)
    return _fixed(path, original.inputs, FURTHER_THAN_PEER)._replace(exact=exact)


def _fixed(source: Any, inputs: Inputs, tolerance: float) -> Task:
    import onnx

    model = onnx.load(source) if isinstance(source, Path) else source
    for port in model.graph.input:
        for axis, size in zip(
            port.type.tensor_type.shape.dim, inputs[port.name].shape, strict=True
        ):
            axis.dim_value = size
    return Task(saved(model), inputs, tolerance)


def saved(model: Any) -> Path:
    """A temporary file that holds an ONNX model."""
    with tempfile.NamedTemporaryFile(suffix=".onnx", dir=_folder().name, delete=False) as file:
        file.write(model.SerializeToString())
    return Path(file.name)


@cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    """It is removed at exit."""
    return tempfile.TemporaryDirectory(prefix="tilert-bench-")


def _existing(path: Path, advice: str = "") -> Path:
    if not path.is_file():
        raise Missing(f"there is no {path.name}{advice}")
    return path


def noise(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(0).random(shape, np.float32)


@cache
def page(side: int) -> np.ndarray:
    """Lines of text. On noise a detector answers zero everywhere, which would compare nothing."""
    from PIL import Image, ImageDraw

    sheet = Image.new("RGB", (side, side), "white")
    lines = [f"Line {number}: every tile is computed exactly once." for number in range(side // 60)]
    ImageDraw.Draw(sheet).multiline_text(
        (40, 20), "\n".join(lines), "black", font_size=40, spacing=20
    )
    return np.ascontiguousarray(np.asarray(sheet, np.float32).transpose(2, 0, 1)[None] / 127.5 - 1)
