"""A server's load on MiniLM, with each engine's default settings: many threads, and a long run."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median
from time import perf_counter, sleep
from typing import Any

import numpy as np
import onnxruntime

import tilert
from bench import tasks
from bench.command import Report, count, parser
from bench.contest import Failure
from bench.engines import ONNX_RUNTIME, TILERT, difference
from bench.rounds import alternate, pause, seconds
from bench.workloads import unet

TOKENS = 16
CALLS = 800
"""The calls of all threads together, in one round."""
UNET_SIDE = 3072
GAP_SECONDS = 0.25
"""The time between the short calls that are made during the long run."""


def under_load(call: Callable[[], object], threads: int) -> list[tuple[float, list[float]]]:
    """One round: its time, and that of each call."""
    calls, start = iter(range(CALLS)), threading.Barrier(threads + 1)

    def client() -> list[float]:
        start.wait()
        return [seconds(call) for _ in calls]

    with ThreadPoolExecutor(threads) as pool:
        clients = [pool.submit(client) for _ in range(threads)]
        start.wait()
        started = perf_counter()
        times = [time for each in clients for time in each.result()]
        whole = perf_counter() - started
    pause()
    sleep(0.1)  # Workers stay awake for a moment too.
    return [(whole, times)]


def threads(rounds: int, clients: int) -> dict[str, Any]:
    """Both engines have had one round before."""
    path, x = tasks.minilm_path(), tasks.tokens(TOKENS)
    with tilert.Session(path) as session:
        peer = onnxruntime.InferenceSession(path)
        if difference(list(session.run(x).values()), peer.run(None, x)) > tasks.TRAINED_TOLERANCE:
            raise Failure("the outputs differ")
        calls = {TILERT: partial(session.run, x), ONNX_RUNTIME: partial(peer.run, None, x)}
        turns = {name: partial(under_load, call, clients) for name, call in calls.items()}
        alternate(turns, 1)
        samples = alternate(turns, rounds)
    row: dict[str, Any] = {}
    for name, each in samples.items():
        whole = median(whole for whole, _ in each)
        middle, tail = np.percentile([times for _, times in each], [50, 99])
        row[name] = {"seconds": whole, "median": middle, "p99": tail}
        print(
            f"{name}, {clients} threads: {CALLS / whole:.0f} calls a second; median "
            f"{middle * 1e3:.1f} ms, 99th percentile {tail * 1e3:.1f} ms"
        )
    print(f"time over the peer's: {row[TILERT]['seconds'] / row[ONNX_RUNTIME]['seconds']:.2f}")
    return {"case": "threads", **row}


def beside(rounds: int, _: int) -> dict[str, Any]:
    """The U-Net's first run counts too, with its planning. No spare worker exists at the start."""
    x, image = tasks.tokens(TOKENS), tasks.noise((1, 3, UNET_SIDE, UNET_SIDE))
    times, runs = [], []
    with (
        tilert.Session(tasks.minilm_path()) as short,
        tilert.Session(unet()) as long,
        ThreadPoolExecutor(1) as thread,
    ):
        short.run(x)
        for _ in range(rounds):
            run = thread.submit(seconds, long.run, image)
            while not sleep(GAP_SECONDS) and not run.done():
                times.append(seconds(short.run, x))
            runs.append(run.result())
    print(
        f"{len(times)} calls during U-Net runs of {median(runs):.1f} s: median "
        f"{median(times) * 1e3:.0f} ms, longest {max(times) * 1e3:.0f} ms"
    )
    return {"case": "beside", "seconds": times, "long_seconds": runs}


def main() -> None:
    cases = {"threads": threads, "beside": beside}
    arguments = parser(__doc__, cases)
    arguments.add_argument("--threads", type=count, default=8)
    options, report = arguments.parse_args(), Report("serving")
    for name in options.only:
        with report.attempt(name):
            report.rows.append(cases[name](options.rounds, options.threads))
    report.finish(None)


if __name__ == "__main__":
    main()
