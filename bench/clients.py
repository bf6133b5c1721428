"""Whole jobs of real programs, unchanged, on tilert and on ONNX Runtime.

It needs the `clients` extra, which `make test-clients` installs in `.venv/clients`. Every turn is a
new process on the same cores. "new" is the job's time after the client's first call, on shapes that
it has not seen, and "again" is the time of the same job once more.
"""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench import command
from bench.client_jobs import JOBS
from bench.contest import Failure, check
from bench.engines import ONNX_RUNTIME, TILERT
from bench.rounds import alternate, on_cores
from tilert.host import usable_cores

LAUNCHERS = {ONNX_RUNTIME: [], TILERT: ["-m", "tilert.ort"]}
MODULES = {ONNX_RUNTIME: "onnxruntime", TILERT: "tilert.ort"}
"""What `import onnxruntime` must have given in each engine's process."""
REST_SECONDS = 0.5
"""The pause after a turn, in which the system frees the memory of its processes."""


class Turn(NamedTuple):
    new_seconds: float
    again_seconds: float
    outputs: list[np.ndarray]


def run_job(name: str, engine: str) -> Turn:
    """Runs a job in a process of its own. Raises Failure if that fails."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results.npz")
        arguments = [sys.executable, *LAUNCHERS[engine], "-m", "bench.client_jobs", name, path]
        ended = subprocess.run(
            arguments, cwd=Path(__file__).parents[1], capture_output=True, text=True
        )
        if ended.returncode:
            raise Failure(f"{engine}: {ended.stderr[-2000:]}")
        with np.load(path) as saved:
            results = dict(saved)
    if (module := results.pop("engine")) != MODULES[engine]:
        raise Failure(f"the turn of {engine} ran on {module}")
    return Turn(*results.pop("seconds").tolist(), list(results.values()))


def prepare(name: str) -> None:
    if make := JOBS[name].prepare:
        make()


def measure(name: str, cores: int, rounds: int) -> dict[str, float | str]:
    def turn(engine: str) -> list[Turn]:
        with on_cores(cores):
            result = run_job(name, engine)
        time.sleep(REST_SECONDS)
        return [result]

    prepare(name)
    turn(TILERT)  # This fills the cache of kernels, as any earlier use of the client would have.
    turns = alternate({engine: partial(turn, engine) for engine in LAUNCHERS}, rounds)
    expected, tolerance = turns[ONNX_RUNTIME][0].outputs, JOBS[name].tolerance
    row: dict[str, float | str] = {"job": name}
    row["difference"] = max(check(TILERT, x.outputs, expected, tolerance) for x in turns[TILERT])
    for engine, samples in turns.items():
        row[f"{engine} new"], row[f"{engine} again"] = np.median([x[:2] for x in samples], axis=0)
    return row


def main() -> None:
    parser = command.parser(__doc__, JOBS)
    parser.add_argument("--cores", type=command.count, default=usable_cores())
    options = parser.parse_args()
    report = command.Report("clients")
    columns = f"{TILERT:>8} {ONNX_RUNTIME:>12} {'ratio':>6}"
    print(f"{'':20}{'new, seconds':^28}  {'again, seconds':^28}")
    print(f"{'job':20}{columns}  {columns}  difference")
    for name in options.only:
        with report.attempt(name):
            report.rows.append(row := measure(name, options.cores, options.rounds))
            pairs = [(row[f"{TILERT} {x}"], row[f"{ONNX_RUNTIME} {x}"]) for x in ("new", "again")]
            cells = (f"{ours:8.3f} {theirs:12.3f} {ours / theirs:6.2f}" for ours, theirs in pairs)
            print(f"{name:20}{'  '.join(cells)}  {row['difference']:10.1e}")
    report.finish(None, cores=options.cores)


if __name__ == "__main__":
    main()
