"""Whether the benchmarks' models give one set of bits on every instruction set and platform.

Each model and its inputs are saved once, at a size that an emulator can manage. Every instruction
set of this CPU then runs those files, and so does each `--python`, such as the emulated ones of
`make test-arm` and `make test-windows`.
"""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import tilert
from bench import tasks, varying
from bench.contest import Task, VaryingTask
from bench.engines import Inputs
from bench.speed import WORKLOADS
from tilert.jit import llvm
from tilert.jit.isa import ISAS

SMALLER: dict[str, Callable[[], Task | VaryingTask]] = {
    "upscaler": partial(tasks.image_network, "upscaler", 40),
    "unet": partial(tasks.image_network, "unet", 96),
    "ppocr_detector": partial(tasks.text_detector, 192),
    "minilm": partial(tasks.minilm, 40),
    "attention_16k": partial(tasks.attention, 300),
    "lstm_2000": partial(tasks.lstm, 100),
    "minilm_int8": partial(tasks.minilm_int8, 40),
    "minilm_fp16": partial(tasks.minilm_fp16, 40),
    "upscaler_fp16": partial(tasks.upscaler_fp16, 40),
    "distilgpt2_int8_tokens": partial(varying.quantised_generation, "distilgpt2", "int8", 16, 2),
    "smollm2_q4_tokens": partial(varying.quantised_generation, "smollm2", "q4", 16, 2),
}
REPEATS = {"mobilenet_v2_batch16", "resnet18_avx2", "minilm_sentences", "smollm2_after_1000"}
"""The rows of `bench.speed` whose models other rows have too."""
CALLS = 2
"""The calls of a varying job that are compared. For a decoder, those are a prompt and a step."""

DIGEST = """
import hashlib, sys
import numpy as np, tilert
digest, portable = hashlib.sha256(), []
with tilert.Session(sys.argv[1], workers=0) as session:
    for file in sys.argv[2:]:
        inputs = dict(np.load(file))
        for output in session.run(inputs).values():
            digest.update(output.tobytes())
        portable.append(session.plan(inputs).portable)
print(digest.hexdigest()[:8] + ("*" if False in portable else ""))
"""


def calls_of(task: Task | VaryingTask) -> list[Inputs]:
    if isinstance(task, Task):
        return [task.inputs]
    calls: list[Inputs] = []
    with tilert.Session(task.model, workers=0) as session:
        task.warm_up(lambda inputs: calls.append(inputs) or list(session.run(inputs).values()))
    return calls[:CALLS]


def digest(python: str, isa: str, files: list[str], folder: str) -> str:
    """Paths are relative to `folder`, so that Windows's Python reads them too."""
    environment = os.environ | {"TILERT_ISA": isa, "PYTHONPATH": str(Path.cwd())}
    done = subprocess.run(
        [python, "-c", DIGEST, *files],
        cwd=folder,
        env=environment,
        input="",
        capture_output=True,
        text=True,
    )
    return done.stdout.strip() or f"failed: {done.stderr[-500:]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(x for x in WORKLOADS if x not in REPEATS))
    parser.add_argument("--python", action="append", default=[], help="another platform's")
    options = parser.parse_args()
    here = [name for name, isa in ISAS.items() if isa.has_fma and llvm.runnable(isa)]
    runners = [(sys.executable, isa) for isa in here]
    runners += [(str(Path(python).absolute()), "") for python in options.python]
    print(f"{'':24}", *(f"{isa or python:11}" for python, isa in runners), "(* is not portable)")
    differing = []
    for name in options.only.split(","):
        try:
            task = SMALLER.get(name, WORKLOADS[name].task)()
        except tasks.Missing as reason:
            print(f"{name:24} skipped: {reason}")
            continue
        with TemporaryDirectory() as folder:
            files = [Path(shutil.copy(task.model, folder)).name]
            for number, inputs in enumerate(calls_of(task)):
                files.append(f"{number}.npz")
                np.savez(Path(folder, files[-1]), **inputs)
            digests = [digest(*runner, files, folder) for runner in runners]
        print(f"{name:24}", *(f"{x:11}" for x in digests), flush=True)
        differing += [name] * (len(set(digests)) > 1 or digests[0].startswith("failed"))
    sys.exit(f"These differ: {', '.join(differing)}" if differing else 0)


if __name__ == "__main__":
    main()
