"""The fixed costs: a call of a tiny model, and a new process's first answer."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import tilert
from bench.tasks import models_folder
from bench.workloads import WORKLOADS

CALLS = 5000
PROCESSES = 5
FIRST_ANSWER = """
import sys, numpy, tilert
tilert.Session(sys.argv[1]).run(numpy.ones((1, 3, 224, 224), "float32"))
print(flush=True)
"""
PEER_FIRST_ANSWER = """
import sys, numpy, onnxruntime
x = numpy.ones((1, 3, 224, 224), "float32")
onnxruntime.InferenceSession(sys.argv[1]).run(None, {"x": x})
print(flush=True)
"""


def tiny_call(path: Path) -> None:
    import onnxruntime

    session, peer = tilert.Session(path), onnxruntime.InferenceSession(path)
    (port,) = session.inputs
    x = {port.name: np.random.default_rng(0).random(port.shape, np.float32)}
    np.testing.assert_allclose(session.run(x)[0], peer.run(None, x)[0], atol=1e-4)
    calls = {"tilert": lambda: session.run(x), "ONNX Runtime": lambda: peer.run(None, x)}
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(5):
        for name, call in calls.items():
            time.sleep(0.2)
            for _ in range(CALLS // 5):
                start = time.perf_counter()
                call()
                seconds[name].append(time.perf_counter() - start)
    medians = (f"{name} {statistics.median(x) * 1e6:.0f} us" for name, x in seconds.items())
    print(f"{path.name}, median call: {', '.join(medians)}")


def first_answer(script: str, model: Path, cache: Path) -> float:
    command, start = [sys.executable, "-c", script, model], time.perf_counter()
    environment = os.environ | {"TILERT_CACHE": str(cache)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        if not process.stdout.readline():
            raise SystemExit("the process gave no answer")
        return time.perf_counter() - start


def first_answers() -> None:
    with tempfile.TemporaryDirectory() as name:
        model = Path(name) / "resnet50.onnx"
        onnx.save(WORKLOADS["resnet50"](), model)
        scripts = FIRST_ANSWER, FIRST_ANSWER, PEER_FIRST_ANSWER
        rounds = [
            [first_answer(script, model, Path(name) / str(number)) for script in scripts]
            for number in range(PROCESSES)
        ]
    cold, warm, peer = np.median(rounds, axis=0)
    print(
        f"ResNet-50, first answer of a new process: {cold:.1f} s with an empty cache, "
        f"{warm:.1f} s with a full one; ONNX Runtime {peer:.1f} s"
    )


if __name__ == "__main__":
    if (mnist := models_folder() / "mnist.onnx").is_file():
        tiny_call(mnist)
    else:
        print("mnist.onnx is skipped: set TILERT_MODELS to its folder")
    first_answers()
