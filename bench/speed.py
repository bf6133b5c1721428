"""tilert's time over that of ONNX Runtime, OpenVINO and LiteRT, on equal cores."""

import platform
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from bench import tasks, varying
from bench.command import KERNELS, Report, counts, parser, show_memory, some_of
from bench.contest import Entry, Task, VaryingTask, contest, varying_contest
from bench.engines import LITERT, ONNX_RUNTIME, OPENVINO, TILERT
from tilert.host import usable_cores

TARGET_CORES = 2
ROUNDS = 15
"""With fewer, the ratios of short calls swing by a quarter on a shared host."""
FEW_ROUNDS = 3
"""For calls that take seconds."""


class Workload(NamedTuple):
    task: Callable[[], Task | VaryingTask]
    target: float | None = None
    """For native kernels on TARGET_CORES, as a ratio to the fastest peer."""
    peers: tuple[str, ...] = (ONNX_RUNTIME, OPENVINO)
    environment: Mapping[str, str] = {}
    rounds: int = ROUNDS
    settings: Mapping[str, Any] = {}


def _tflite(file: str, scale: float, target: float | None = None) -> Workload:
    return Workload(partial(tasks.trained, f"{file}.tflite", scale), target, (LITERT,))


def _varying(task: Callable[..., VaryingTask], target: float | None, *arguments: Any) -> Workload:
    return Workload(partial(task, *arguments), target, (ONNX_RUNTIME,), rounds=FEW_ROUNDS)


def _on_x86(name: str) -> Task:
    if platform.machine() not in ("x86_64", "AMD64"):
        raise tasks.Missing("this CPU has no AVX2")
    return tasks.classifier(name)


WORKLOADS = {
    "mobilenet_v1": Workload(partial(tasks.classifier, "mobilenet_v1"), 0.9),
    "mobilenet_v2": Workload(partial(tasks.classifier, "mobilenet_v2"), 0.8),
    "resnet18": Workload(partial(tasks.classifier, "resnet18"), 0.6),
    "resnet50": Workload(partial(tasks.classifier, "resnet50"), 0.8),
    "upscaler": Workload(partial(tasks.image_network, "upscaler", 512), 0.33, rounds=FEW_ROUNDS),
    "unet": Workload(partial(tasks.image_network, "unet", 1024), 0.55, rounds=FEW_ROUNDS),
    "ppocr_detector": Workload(partial(tasks.text_detector, 1280), 0.65),
    "minilm": Workload(partial(tasks.minilm, 128), 0.85),
    "vit": Workload(tasks.vit, 0.95),
    "gtcrn_step": Workload(tasks.denoiser_step, 1.0, (ONNX_RUNTIME,)),
    "attention_16k": Workload(
        partial(tasks.attention, 16384),
        1.0,
        (ONNX_RUNTIME,),
        rounds=FEW_ROUNDS,
        settings={"memory_limit": "64MiB"},
    ),
    "lstm_2000": Workload(partial(tasks.lstm, 2000), 1.0),
    "yolox_nano": Workload(partial(tasks.trained, "yolox_nano_416.onnx", 255), 1.1),
    "deeplab_v3": _tflite("deeplabv3_257_float", 1, 1.25),
    "mobilenet_v1_0.25": _tflite("mobilenet_v1_0.25_224_float", 1, 1.25),
    "mobilenet_v1_0.25_uint8": _tflite("mobilenet_v1_0.25_224_uint8", 255),
    "mobilenet_v2_uint8": _tflite("mobilenet_v2_1.0_224_uint8", 255, 0.8),
    "mobilenet_v2_batch16": Workload(partial(tasks.classifier, "mobilenet_v2", 16)),
    "resnet18_avx2": Workload(
        partial(_on_x86, "resnet18"),
        peers=(OPENVINO,),
        environment={"TILERT_ISA": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"},
    ),
    "minilm_int8": Workload(partial(tasks.minilm_int8, 128), 1.0, (ONNX_RUNTIME,)),
    "vit_qdq": Workload(tasks.vit_qdq, 1.0, (ONNX_RUNTIME,)),
    "resnet50_qdq": Workload(tasks.resnet50_qdq, 1.0, (ONNX_RUNTIME,)),
    "minilm_fp16": Workload(partial(tasks.minilm_fp16, 128), 0.9, (ONNX_RUNTIME,)),
    "upscaler_fp16": Workload(partial(tasks.upscaler_fp16, 256), 0.5, (ONNX_RUNTIME,)),
    "minilm_sentences": _varying(varying.minilm, 0.9),
    "distilgpt2_tokens": _varying(varying.generation, 1.0, "distilgpt2", 16, 128),
    "smollm2_tokens": _varying(varying.generation, 1.0, "smollm2", 16, 128),
    "distilgpt2_int8_tokens": _varying(
        varying.quantised_generation, 1.0, "distilgpt2", "int8", 16, 128
    ),
    "smollm2_q4_tokens": _varying(varying.quantised_generation, 1.0, "smollm2", "q4", 16, 128),
    "smollm2_after_1000": _varying(varying.continuation, None, "smollm2", 1000, 32),
    "whisper_tokens": _varying(varying.whisper, 1.0, 128),
    "ppocr_lines": _varying(varying.text_recogniser, 1.0),
    "lstm_lengths": _varying(varying.lstm, 1.0),
    "piper_sentences": _varying(varying.piper, None),
}

HEADING = f"""
{"":37}{"tilert":^22}{"fastest peer":^37}{"ratio to":^14}
{"workload":24}cores kernels{"ms":>8}{"p90":>8}{"MiB":>6}  {"":13}{"ms":>8}{"p90":>8}{"MiB":>6}\
{"ORT":>6}{"fastest":>8}  target"""


def measure(name: str, task: Any, cores: int, kernels: list[str], rounds: int) -> list[dict]:
    """A row for each kernel set."""
    _, target, peers, environment, _, settings = WORKLOADS[name]
    entries = {peer: Entry(peer, cores, {}, environment) for peer in peers}
    entries |= {
        each: Entry(TILERT, cores, {"kernels": each, **settings}, environment) for each in kernels
    }
    results = (varying_contest if isinstance(task, VaryingTask) else contest)(entries, task, rounds)
    times = {key: result.median_seconds for key, result in results.items()}
    return [
        {
            "workload": name,
            "cores": cores,
            "kernels": each,
            "tilert": results[each]._asdict(),
            "peers": {peer: results[peer]._asdict() for peer in peers},
            "fastest": min(peers, key=times.__getitem__),
            "ratios": {peer: times[each] / times[peer] for peer in peers},
            "target": target if (cores, each) == (TARGET_CORES, "native") else None,
        }
        for each in kernels
    ]


def show(row: dict[str, Any]) -> str:
    def figures(result: dict[str, Any]) -> str:
        median, p90 = result["median_seconds"] * 1e3, result["p90_seconds"] * 1e3
        return f"{median:8.2f}{p90:8.2f}{show_memory(result['peak_bytes']):>6}"

    ratios, fastest, target = row["ratios"], row["fastest"], row["target"]
    to_onnx_runtime = f"{ratios[ONNX_RUNTIME]:.2f}" if ONNX_RUNTIME in ratios else "-"
    verdict = f"  {target:.2f} {'met' if ratios[fastest] <= target else 'missed'}" if target else ""
    return (
        f"{row['workload']:24}{row['cores']:5} {row['kernels']:7}{figures(row['tilert'])}  "
        f"{fastest:13}{figures(row['peers'][fastest])}{to_onnx_runtime:>6}{ratios[fastest]:8.2f}"
        f"{verdict}"
    )


def draw(figure: Any, rows: list[dict[str, Any]]) -> None:
    names = list(dict.fromkeys(row["workload"] for row in rows))
    series = list(dict.fromkeys((row["cores"], row["kernels"]) for row in rows))
    figure.set_size_inches(9, 2 + 0.2 * len(names) * len(series))
    axes, height = figure.subplots(), 0.8 / len(series)
    for number, (cores, kernels) in enumerate(series):
        own = [row for row in rows if (row["cores"], row["kernels"]) == (cores, kernels)]
        places = [names.index(row["workload"]) - 0.4 + (number + 0.5) * height for row in own]
        ratios = [row["ratios"][row["fastest"]] for row in own]
        label = f"{cores} core{'s' * (cores > 1)}, {kernels} kernels"
        axes.barh(places, ratios, height, label=label)
        for row, place, ratio in zip(own, places, ratios, strict=True):
            text, margin = f"{ratio:.2f} x {row['fastest']}", axes.get_yaxis_transform()
            axes.text(1.01, place, text, transform=margin, va="center", fontsize="x-small")
    axes.axvline(1, color="gray", linewidth=1, zorder=0)
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.margins(y=0.02)
    axes.set_xlabel("tilert's median time over the fastest peer's (below 1, tilert is faster)")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)


def main() -> None:
    options = parser(__doc__, WORKLOADS)
    options.add_argument("--cores", type=counts, default=sorted({1, min(2, usable_cores())}))
    options.add_argument("--kernels", type=some_of(KERNELS), default=["native"])
    options.set_defaults(rounds=None)
    chosen = options.parse_args()
    if max(chosen.cores) > usable_cores():
        options.error(f"--cores: only {usable_cores()} are usable here")
    report = Report("speed")
    print(HEADING)
    for name in chosen.only:
        with report.attempt(name):
            task, rounds = WORKLOADS[name].task(), chosen.rounds or WORKLOADS[name].rounds
            for cores in chosen.cores:
                for row in measure(name, task, cores, chosen.kernels, rounds):
                    report.rows.append(row)
                    print(show(row))
    report.finish(draw)


if __name__ == "__main__":
    main()
