"""Zarr to Zarr beside .npy to .npy, a window of a result, and runs that are killed and resumed."""

import multiprocessing
import shutil
import tempfile
from argparse import Namespace
from pathlib import Path
from statistics import median
from time import perf_counter, sleep
from typing import Any

import numpy as np
import onnx
import zarr

import tilert
from bench.command import Report, count, parser, show_memory
from bench.contest import Failure
from bench.rounds import alternate
from bench.sampler import peak_bytes
from bench.workloads import unet
from tilert.host import disk_backed_folder
from tilert.storage.piecewise import boxes

CHUNKS = (1, 3, 512, 512)
TINY_SIDE = 64
WINDOW = 512
KILLS = 20
SAMPLE_SECONDS = 0.05
SPAWN = multiprocessing.get_context("spawn")


class Trial:
    """The U-Net, and the same 8-bit noise as float32 in a .npy file and in a compressed Zarr."""

    def __init__(self, folder: Path, side: int, options: Namespace) -> None:
        self.folder, self.side = folder, side
        self._settings = {"workers": options.workers, "memory_limit": options.limit}
        onnx.save(unet(), folder / "unet.onnx")
        random = np.random.default_rng(0)
        for name, shape in (("x", (1, 3, side, side)), ("tiny", (1, 3, TINY_SIDE, TINY_SIDE))):
            mapped = np.lib.format.open_memmap(folder / f"{name}.npy", "w+", np.float32, shape)
            chunked = zarr.create_array(
                folder / f"{name}.zarr", shape=shape, dtype="f4", chunks=CHUNKS
            )
            for box in boxes(shape, 4, CHUNKS):
                mapped[box] = chunked[box] = random.integers(256, size=mapped[box].shape) / 255
        self.run("tiny.zarr", "warm.zarr")  # This fills the cache of kernels.

    def start(self, source: str, destination: str, **options: Any) -> Any:
        paths = [self.folder / name for name in ("unet.onnx", source, destination)]
        process = SPAWN.Process(target=tilert.predict, args=paths, kwargs=self._settings | options)
        process.start()
        return process

    def run(self, source: str, destination: str, **options: Any) -> tuple[float, int]:
        """The seconds and the peak memory of a new process, from its start to its end."""
        started, process = perf_counter(), self.start(source, destination, **options)
        peak = peak_bytes(process.pid, process.join, SAMPLE_SECONDS)
        if process.exitcode:
            raise Failure(f"the run from {source} ended with code {process.exitcode}")
        return perf_counter() - started, peak or 0

    def kill(self, after: float) -> bool:
        """Starts or resumes a run, and kills it after so many seconds. False if it had finished."""
        process = self.start("x.zarr", "resumed.zarr", resume=True)
        process.join(after)
        process.kill()
        process.join()
        sleep(0.2)  # Its workers notice, and leave.
        return process.exitcode != 0

    def check_bits(self, name: str, other: str, corner: int = 0) -> None:
        ours = zarr.open_array(self.folder / name, mode="r")
        path = self.folder / other
        theirs: Any = (
            np.load(path, "r") if path.suffix == ".npy" else zarr.open_array(path, mode="r")
        )
        for box in boxes(ours.shape, 4, ours.chunks):
            moved = (*box[:2], *(slice(cut.start + corner, cut.stop + corner) for cut in box[2:]))
            if not np.array_equal(ours[box], theirs[moved]):
                raise Failure(f"{name} differs from {other}")


def streaming(trial: Trial, rounds: int) -> dict[str, Any]:
    turns = {end: lambda end=end: [trial.run(f"x.{end}", f"y.{end}")] for end in ("npy", "zarr")}
    samples, (_, idle) = alternate(turns, rounds), trial.run("tiny.zarr", "warm.zarr")
    trial.check_bits("y.zarr", "y.npy")
    seconds = {end: median(time for time, _ in runs) for end, runs in samples.items()}
    peaks = {end: max(peak for _, peak in runs) for end, runs in samples.items()}
    for end in turns:
        memory = f"peak {show_memory(peaks[end])} MiB, growth {show_memory(peaks[end] - idle)}"
        print(f"{end} to {end}, {trial.side} a side: {seconds[end]:.1f} s, {memory}")
    corner = trial.side // 2 - WINDOW // 2
    window, _ = trial.run(
        "x.zarr", "part.zarr", window=dict.fromkeys("yx", slice(corner, corner + WINDOW))
    )
    trial.check_bits("part.zarr", "y.npy", corner)
    print(f"Zarr over .npy: {seconds['zarr'] / seconds['npy']:.2f}; a window: {window:.1f} s")
    return {"case": "streaming", "seconds": seconds, "peak_bytes": peaks, "window_seconds": window}


def resuming(trial: Trial, rounds: int) -> dict[str, Any]:
    """Times leave out the start-up, which is that of a tiny input."""
    start_up = median(trial.run("tiny.zarr", "warm.zarr", resume=True)[0] for _ in range(3))
    wholes, rests = [], []
    for _ in range(rounds):
        wholes.append(trial.run("x.zarr", "y.zarr")[0] - start_up)
        trial.kill(start_up + 0.75 * wholes[-1])
        rests.append(trial.run("x.zarr", "resumed.zarr", resume=True)[0] - start_up)
        trial.check_bits("resumed.zarr", "y.zarr")
    whole, rest, random = median(wholes), median(rests), np.random.default_rng(0)
    print(f"{trial.side} a side, after {start_up:.1f} s of start-up: whole {whole:.1f} s")
    print(f"killed at three quarters and resumed: {rest:.1f} s, {rest / whole:.2f} of the whole")
    shutil.rmtree(trial.folder / "resumed.zarr")
    kills = 0
    while kills < KILLS:
        if trial.kill(random.uniform(0.5 * start_up, start_up + whole / 5)):
            kills += 1
        else:
            trial.check_bits("resumed.zarr", "y.zarr")
    last = trial.run("x.zarr", "resumed.zarr", resume=True)[0] - start_up
    trial.check_bits("resumed.zarr", "y.zarr")
    print(f"killed at {kills} random moments: the same bits, and the last run took {last:.1f} s")
    return {"case": "resuming", "whole_seconds": whole, "rest_seconds": rest, "kills": kills}


def main() -> None:
    cases = {"streaming": (streaming, 16384), "resuming": (resuming, 8192)}
    arguments = parser(__doc__, cases)
    arguments.set_defaults(rounds=1)
    arguments.add_argument("--shrink", type=count, default=1, help="divides the input's sides")
    arguments.add_argument("--limit", default="256MiB")
    arguments.add_argument("--workers", type=count, default=2)
    arguments.add_argument("--folder", default=disk_backed_folder(), help="for inputs and outputs")
    options, report = arguments.parse_args(), Report("files")
    for name in options.only:
        measure, side = cases[name]
        with report.attempt(name), tempfile.TemporaryDirectory(dir=options.folder) as folder:
            trial = Trial(Path(folder), side // options.shrink // 8 * 8, options)
            report.rows.append(measure(trial, options.rounds))
    report.finish(None)


if __name__ == "__main__":
    main()
