"""The fixed cost of a call, as a tiny model shows it."""

import statistics
import time
from pathlib import Path

import numpy as np

import tilert
from bench.tasks import models_folder

CALLS = 5000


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


if __name__ == "__main__":
    if (mnist := models_folder() / "mnist.onnx").is_file():
        tiny_call(mnist)
    else:
        print("mnist.onnx is skipped: set TILERT_MODELS to its folder")
