"""Makes the text, speech and quantised benchmark models, for `bench.speed`.

    python -m bench.export_models [NAME...]

It needs torch (install the CPU build first), optimum-onnx, onnxruntime and onnxscript, best in an
environment of their own. The models go to the folder in TILERT_EXPORTS, or else to
bench/out/models. One whose folder exists is skipped. All take about 3.5 GB.
"""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16
from optimum.exporters.onnx import main_export

from bench import workloads

PIPER = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
TOKENIZER = ["config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]


def exported(repository, task):
    return lambda out: main_export(repository, output=out, task=task, do_validation=False)


def downloaded(repository, *files):
    return lambda out: [
        shutil.copy(hf_hub_download(repository, name), out / Path(name).name) for name in files
    ]


class Images(quantization.CalibrationDataReader):
    def __init__(self, name):
        random = np.random.default_rng(0)
        self.feeds = iter([{name: random.random((1, 3, 224, 224), dtype="f")} for _ in range(2)])

    def get_next(self):
        return next(self.feeds, None)


def four_bits(source, target):
    quantiser = MatMulNBitsQuantizer(
        onnx.load(source), block_size=32, is_symmetric=True, accuracy_level=4
    )
    quantiser.process()
    quantiser.model.save_model_to_file(str(target))


def static(source, target, name, **settings):
    quantization.quantize_static(
        source,
        target,
        Images(name),
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
        **settings,
    )


def quant(out):
    folder = out.parent
    quantization.quantize_dynamic(folder / "distilgpt2/model.onnx", out / "distilgpt2_int8.onnx")
    four_bits(folder / "smollm2/model.onnx", out / "smollm2_q4.onnx")
    static(
        folder / "vit/model.onnx",
        out / "vit_qdq.onnx",
        "pixel_values",
        op_types_to_quantize=["MatMul", "Conv", "Gemm"],
    )
    onnx.save(
        convert_float_to_float16(onnx.load(folder / "minilm/model.onnx"), keep_io_types=True),
        out / "minilm_fp16.onnx",
    )
    onnx.save(convert_float_to_float16(workloads.upscaler()), out / "upscaler_fp16.onnx")
    onnx.save(workloads.WORKLOADS["resnet50"](), plain := out / "resnet50.onnx")
    static(plain, out / "resnet50_qdq.onnx", "x")
    plain.unlink()


MODELS = {
    "minilm": downloaded(
        "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", "onnx/model_quantized.onnx", *TOKENIZER
    ),
    "piper": downloaded("rhasspy/piper-voices", PIPER, PIPER + ".json"),
    "distilgpt2": exported("distilbert/distilgpt2", "text-generation-with-past"),
    "smollm2": exported("HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation-with-past"),
    "whisper": exported("openai/whisper-tiny", "automatic-speech-recognition-with-past"),
    "vit": exported("google/vit-base-patch16-224", "image-classification"),
    "quant": quant,
}


def make(folder, names):
    for name in names or MODELS:
        if not (folder / name).exists():
            (partial := folder / f"{name}.part").mkdir(parents=True, exist_ok=True)
            MODELS[name](partial)
            partial.rename(folder / name)


if __name__ == "__main__":
    make(Path(os.environ.get("TILERT_EXPORTS", Path(__file__).parent / "out/models")), sys.argv[1:])
