"""The time from a new process to its first answer, with an empty cache and with a filled one."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter, sleep
from typing import Any

import numpy as np

from bench import tasks
from bench.command import Report, parser
from bench.contest import Failure
from bench.engines import ONNX_RUNTIME, difference
from bench.rounds import alternate
from bench.workloads import WORKLOADS

SCRIPT = """
import sys, numpy
x = dict(numpy.load(sys.argv[2]))
{}
print(flush=True)
numpy.save(sys.argv[3], y)
"""
OURS = "import tilert; s = tilert.Session(sys.argv[1]); y = s.run(x)[0]"
THEIRS = "import onnxruntime as o; s = o.InferenceSession(sys.argv[1]); y = s.run(None, x)[0]"
MODELS = {
    "resnet50": lambda: (
        tasks.saved(WORKLOADS["resnet50"]()),
        {"x": tasks.noise((1, 3, 224, 224))},
    ),
    "text_detector": lambda: (tasks.text_detector_path(), {"x": tasks.page(1280)}),
    "minilm": lambda: (tasks.minilm_path(), tasks.tokens(128)),
}


def first_answer(line: str, model: Path, folder: Path, cache: Path | None) -> list[float]:
    """With no `cache`, the process gets an empty one."""
    command = [sys.executable, "-c", SCRIPT.format(line), model, "x.npz", f"{line == OURS}.npy"]
    environment = os.environ | {"TILERT_CACHE": str(cache or tempfile.mkdtemp(dir=folder))}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    start = perf_counter()
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE) as process:
        if not process.stdout.readline():
            raise Failure("the process gave no answer")
        elapsed = perf_counter() - start
    sleep(0.3)
    return [elapsed]


def measure(name: str, folder: Path, rounds: int) -> dict[str, Any]:
    """Files are in the system's cache, since a first round is dropped."""
    model, inputs = MODELS[name]()
    np.savez(folder / "x.npz", **inputs)
    turns = {
        "filled": partial(first_answer, OURS, model, folder, folder / "cache"),
        "empty": partial(first_answer, OURS, model, folder, None),
        ONNX_RUNTIME: partial(first_answer, THEIRS, model, folder, None),
    }
    turns["filled"](), turns[ONNX_RUNTIME]()
    ours, theirs = ([np.load(folder / f"{is_ours}.npy")] for is_ours in (True, False))
    if difference(ours, theirs) > tasks.TRAINED_TOLERANCE:
        raise Failure("the outputs differ")
    row = {key: median(samples) for key, samples in alternate(turns, rounds).items()}
    filled, empty, peer = row.values()
    print(
        f"{name}: {filled:.2f} s with a filled cache ({filled - peer:+.2f}), {empty:.2f} s with an "
        f"empty one ({empty - peer:+.2f}); {ONNX_RUNTIME} {peer:.2f} s"
    )
    return {"model": name, **row}


def main() -> None:
    options, report = parser(__doc__, MODELS).parse_args(), Report("start_up")
    for name in options.only:
        with report.attempt(name), tempfile.TemporaryDirectory() as folder:
            report.rows.append(measure(name, Path(folder), options.rounds))
    report.finish(None)


if __name__ == "__main__":
    main()
