"""One run from a file to a file, in a fresh process whose memory is sampled from outside."""

import json
import subprocess
import sys
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from bench.engines import ENGINES, TILERT
from bench.sampler import peak_bytes

SAMPLE_SECONDS = 0.02
"""Sampling a large process is slow, and these runs are timed while they are sampled."""


class Job(NamedTuple):
    engine: str
    model: str
    source: str
    target: str
    threads: int
    limit: str = ""


class Outcome(NamedTuple):
    seconds: float
    peak_bytes: int


def measure(job: Job) -> Outcome:
    from bench.contest import Failure

    command = [sys.executable, "-m", "bench.jobs", json.dumps(job)]
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    texts: list[str] = []
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], text=True, **pipes) as process:
        peak = peak_bytes(process.pid, lambda: texts.extend(process.communicate()), SAMPLE_SECONDS)
    if process.returncode:
        last_line = texts[1].strip().rpartition("\n")[2]
        raise Failure(f"{job.engine} exited with {process.returncode}: {last_line}")
    return Outcome(float(texts[0].split()[-1]), peak or 0)


def masking(model: str, shape: tuple[int, ...]) -> Any:
    """A graph around a segmentation model, from a 16-bit slide to an 8-bit mask."""
    import tilert

    g = tilert.Graph()
    x = g.cast(g.input("x", (1, 1, *shape), "uint16"), "float32")
    logits = g.call(tilert.load(model, any_size=True), (x - g.mean(x)) / (g.std(x) + 1e-6))[0]
    g.output(g.cast(logits > 0, "uint8"), "mask")
    return g


def _run_command(job: Job) -> float:
    start = perf_counter()
    from tilert.cli import main

    settings = "--any-size", "--memory-limit", job.limit, "--workers", str(job.threads)
    try:
        main(["run", job.model, job.source, "-o", job.target, *settings])
    except SystemExit as end:
        if end.code:
            raise
    return perf_counter() - start


def _run_masking(job: Job) -> float:
    import zarr

    import tilert

    start, slide = perf_counter(), zarr.open_array(job.source, mode="r")
    graph = masking(job.model, slide.shape)
    with tilert.Session(graph, workers=job.threads, memory_limit=job.limit) as session:
        session.run(slide, into=Path(job.target))
    return perf_counter() - start


def _run_peer(job: Job) -> float:
    """The model's input must be called "x"."""
    start, x = perf_counter(), np.load(job.source)
    np.save(job.target, ENGINES[job.engine](job.model, job.threads)({"x": x})[0])
    return perf_counter() - start


if __name__ == "__main__":
    job = Job(*json.loads(sys.argv[1]))
    ours = _run_masking if job.source.endswith(".zarr") else _run_command
    print((ours if job.engine == TILERT else _run_peer)(job))
