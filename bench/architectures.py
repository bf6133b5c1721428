"""Exported restoration and audio models on inputs that a peer cannot hold, under a memory limit."""

import json
import subprocess
import sys
import tempfile
from argparse import Namespace
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench.command import Report, count, parser, show_memory
from bench.contest import check
from bench.engines import ONNX_RUNTIME, TILERT
from bench.jobs import Job, Outcome, measure
from bench.sampler import peak_bytes
from bench.tasks import TRAINED_TOLERANCE, trained_path
from tilert.host import disk_backed_folder
from tilert.storage.piecewise import boxes

HOUR = 57_600_000
"""Samples, at 16 kHz."""

Shape = tuple[int, ...]


class Case(NamedTuple):
    planned: Shape
    """The input that is only planned."""
    run: Shape = ()
    """The input that is really run, if any."""
    peer: Shape = ()
    """A smaller one, which ONNX Runtime can hold."""
    tiny: Shape = ()


CASES = {
    "swinir": Case((1, 3, 3000, 4000), (1, 3, 2048, 2048), (1, 3, 768, 768), (1, 3, 32, 32)),
    "swinir_dynamo": Case((1, 3, 3000, 4000)),
    "restormer": Case((1, 3, 2048, 2048), (1, 3, 2048, 2048), (1, 3, 1024, 1024), (1, 3, 32, 32)),
    "sr_attention": Case((1, 4, 6144, 6144)),
    "tasnet": Case((1, 1, HOUR)),
    "tasnet_cln": Case((1, 1, HOUR)),
    "demucs_lstm": Case((1, 1, HOUR), (1, 1, HOUR), (1, 1, HOUR // 4), (1, 1, 1024)),
}

_PLAN = """
import json, sys, time, tilert
model, shape, workers, limit = json.loads(sys.argv[1])
session = tilert.Session(model, workers=workers, memory_limit=limit)
start = time.perf_counter()
plan = session.plan(tuple(shape))
print(json.dumps([time.perf_counter() - start, plan.disk_bytes]))
"""


def planning(model: Path, shape: Shape, options: Namespace) -> dict[str, Any]:
    """The time and memory to plan in a fresh process, and the disk that the plan needs."""
    settings = json.dumps([str(model), shape, options.workers, options.limit])
    lines: list[bytes] = []
    with subprocess.Popen([sys.executable, "-c", _PLAN, settings], stdout=subprocess.PIPE) as child:
        peak = peak_bytes(child.pid, lambda: lines.append(child.communicate()[0]), 0.02)
    seconds, disk = json.loads(lines[0])
    return {"planning_seconds": seconds, "planning_bytes": peak, "disk_bytes": disk}


def running(model: Path, case: Case, folder: Path, options: Namespace) -> dict[str, Any]:
    """Times and memory from file to file. Raises Failure unless the engines agree."""

    def run(engine: str, shape: Shape) -> Outcome:
        paths = model, _noise(folder, shape), folder / f"{engine}.npy"
        return measure(Job(engine, *map(str, paths), options.workers, options.limit))

    run(TILERT, case.tiny)  # compiling kernels would swell the baseline
    idle = run(TILERT, case.tiny)
    run(TILERT, case.peer)
    peer = run(ONNX_RUNTIME, case.peer)
    ours, theirs = (np.load(folder / f"{engine}.npy", "r") for engine in (TILERT, ONNX_RUNTIME))
    check(ONNX_RUNTIME, [ours], [theirs], TRAINED_TOLERANCE)
    del ours, theirs
    first, large = run(TILERT, case.run), run(TILERT, case.run)  # the first compiles some kernels
    return {
        "first_seconds": first.seconds,
        "seconds": large.seconds,
        "growth_bytes": max(first.peak_bytes, large.peak_bytes) - idle.peak_bytes,
        "ns_per_cell": large.seconds / prod(case.run[2:]) * 1e9,
        "peer_ns_per_cell": peer.seconds / prod(case.peer[2:]) * 1e9,
        "peer_bytes": peer.peak_bytes,
    }


def _noise(folder: Path, shape: Shape) -> Path:
    path, random = folder / f"{prod(shape)}.npy", np.random.default_rng(0)
    array = np.lib.format.open_memmap(path, "w+", np.float32, shape)
    for box in boxes(shape, array.itemsize):
        array[box] = random.random([cut.stop - cut.start for cut in box], np.float32)
    return path


def show(row: dict[str, Any]) -> str:
    line = f"{row['case']:15}{row['planning_seconds']:7.1f}"
    line += "".join(f"{show_memory(row[f'{key}_bytes']):>8}" for key in ("planning", "disk"))
    if "seconds" in row:
        line += (
            f"{row['first_seconds']:8.1f}{row['seconds']:8.1f}{show_memory(row['growth_bytes']):>8}"
        )
        line += f"{row['ns_per_cell']:9.0f}{row['peer_ns_per_cell']:9.0f}"
        line += f"{show_memory(row['peer_bytes']):>8}"
    return line


def draw(figure: Any, rows: list[dict[str, Any]]) -> None:
    axes = figure.subplots()
    axes.barh([row["case"] for row in rows], [row["disk_bytes"] / 2**30 for row in rows])
    axes.set_xlabel("planned disk, GiB")
    axes.invert_yaxis()


def main() -> None:
    arguments = parser(__doc__, CASES)
    arguments.add_argument("--limit", default="256MiB")
    arguments.add_argument("--workers", type=count, default=2, help="or the peer's threads")
    arguments.add_argument("--folder", default=disk_backed_folder(), help="for inputs and outputs")
    arguments.add_argument("--plan-only", action="store_true")
    options, report = arguments.parse_args(), Report("architectures")
    print(f"{'':15}{'planning':^23}{'tilert':^33}{ONNX_RUNTIME:^17}")
    print(f"{'case':15}seconds     MiB    disk   first seconds  growth  ns/cell  ns/cell     MiB")
    for name in options.only:
        with report.attempt(name), tempfile.TemporaryDirectory(dir=options.folder) as folder:
            case, model = CASES[name], trained_path(f"exported/{name}.onnx").absolute()
            row = {"case": name, **planning(model, case.planned, options)}
            if case.run and not options.plan_only:
                row |= running(model, case, Path(folder).absolute(), options)
            report.rows.append(row)
            print(show(row), flush=True)
    report.finish(draw)


if __name__ == "__main__":
    main()
