"""Memory, disk and time on large inputs under a limit, beside peers that take all they want."""

import tempfile
from argparse import Namespace
from collections.abc import Callable
from math import prod
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import onnx

import tilert
from bench.command import Report, count, parser, show_memory
from bench.contest import check
from bench.engines import ONNX_RUNTIME, OPENVINO, TILERT
from bench.jobs import Job, Outcome, masking, measure
from bench.tasks import TRAINED_TOLERANCE, Missing, text_detector_path, trained_path
from bench.workloads import WORKLOADS
from tilert.host import available_memory, disk_backed_folder
from tilert.storage.piecewise import boxes

ROOMY = "16GiB"
TINY_SIDE = 32
"""Every network here takes multiples of it."""
PROBE_SHARE = 16
"""A peer is first run on about this share of the cells, to see whether all would fit."""
PLANNED_SIDE = 100_000


class Case(NamedTuple):
    model: Callable[[], onnx.ModelProto]
    side: int
    channels: int = 3
    axes: int = 2
    compared: bool = True
    """Whether it is also run with room to spare, and by the peers."""
    suffix: str = ".npy"

    def shape(self, side: int) -> tuple[int, ...]:
        return (1, self.channels, *[side] * self.axes)


def _nuclei() -> onnx.ModelProto:
    return onnx.load(trained_path("unet2d_nuclei.onnx"))


CASES = {
    "unet": Case(WORKLOADS["unet"], 4096),
    "upscaler": Case(WORKLOADS["upscaler"], 4096),
    "nuclei": Case(_nuclei, 4096, channels=1),
    "text_detector": Case(lambda: onnx.load(text_detector_path()), 4096),
    "unet3d": Case(WORKLOADS["unet3d"], 256, axes=3),
    "unet_16k": Case(WORKLOADS["unet"], 16384, compared=False),
    "zarr_mask": Case(_nuclei, 16384, channels=1, compared=False, suffix=".zarr"),
}


class Trial:
    """The files and the runs of one case."""

    def __init__(self, case: Case, folder: Path, options: Namespace) -> None:
        self.case, self._folder, self._options = case, folder, options
        self.side = _multiple(case.side / options.shrink)
        self._model = folder / "model.onnx"
        onnx.save(case.model(), self._model)

    def plan(self, limit: str) -> Any:
        is_slide = self.case.suffix == ".zarr"
        model = masking(str(self._model), (self.side,) * 2) if is_slide else self._model
        settings = {"workers": self._options.workers, "memory_limit": limit, "any_size": True}
        with tilert.Session(model, **settings) as session:
            return session.plan(self._source(self.side), into=self._target(TILERT))

    def run(self, engine: str, side: int, limit: str = "") -> Outcome:
        model = self._model if engine == TILERT else self._sized(side)
        paths = model, self._source(side), self._target(engine)
        job = Job(engine, *map(str, paths), self._options.workers, limit)
        seconds, peaks = zip(*(measure(job) for _ in range(self._options.rounds)), strict=True)
        return Outcome(median(seconds), max(peaks))

    def run_peer(self, engine: str) -> Outcome:
        """Raises Missing if it would not fit, and Failure unless it agrees with tilert."""
        small = _multiple(self.side / PROBE_SHARE ** (1 / self.case.axes))
        idle, probe = (self.run(engine, side).peak_bytes for side in (TINY_SIDE, small))
        need = idle + (probe - idle) * (self.side / small) ** self.case.axes
        if need > available_memory():
            raise Missing(f"it would need about {need / 2**30:.0f} GiB")
        outcome = self.run(engine, self.side)
        theirs, ours = (np.load(self._target(name), "r") for name in (engine, TILERT))
        if np.abs(theirs).max() > TRAINED_TOLERANCE:  # on noise, a detector answers zero
            check(engine, [ours], [theirs], TRAINED_TOLERANCE)
        return outcome

    def _target(self, engine: str) -> Path:
        return self._folder / f"{engine}{self.case.suffix}"

    def _source(self, side: int) -> Path:
        """Noise, written piece by piece."""
        path, shape = self._folder / f"{side}{self.case.suffix}", self.case.shape(side)
        if path.exists():
            return path
        if self.case.suffix == ".zarr":
            import zarr

            chunk, scale = (min(side, 1024),) * 2, 4096
            array = zarr.create_array(path, shape=shape[2:], dtype="uint16", chunks=chunk)
        else:
            chunk, scale = None, 1
            array = np.lib.format.open_memmap(path, "w+", np.float32, shape)
        random = np.random.default_rng(0)
        for box in boxes(array.shape, array.dtype.itemsize, chunk):
            noise = random.random([cut.stop - cut.start for cut in box], np.float32)
            array[box] = (noise * scale).astype(array.dtype)
        return path

    def _sized(self, side: int) -> Path:
        """The model for a peer: its input is called "x", and has a fixed shape."""
        model = onnx.load(self._model)
        graph, name = model.graph, model.graph.input[0].name
        for node in graph.node:
            node.input[:] = ["x" if source == name else source for source in node.input]
        sized = onnx.helper.make_tensor_value_info(
            "x", onnx.TensorProto.FLOAT, self.case.shape(side)
        )
        graph.input[0].CopyFrom(sized)
        graph.ClearField("value_info")
        for output in graph.output:
            output.type.tensor_type.ClearField("shape")
        onnx.save(model, path := self._folder / "sized.onnx")
        return path


def _multiple(side: float) -> int:
    return max(round(side / TINY_SIDE), 1) * TINY_SIDE


def run_case(report: Report, name: str, trial: Trial, options: Namespace) -> None:
    cells = prod(trial.case.shape(trial.side)[2:])

    def add(engine: str, outcome: Outcome, **more: Any) -> None:
        row = {"case": name, "side": trial.side, "engine": engine, **outcome._asdict(), **more}
        report.rows.append(row | {"ns_per_cell": outcome.seconds / cells * 1e9})
        sizes = (row.get(f"{key}_bytes") for key in ("peak", "growth", "planned", "disk"))
        print(
            f"{name:14}{trial.side:6}  {engine:16}{outcome.seconds:9.2f}"
            f"{report.rows[-1]['ns_per_cell']:9.0f}"
            + "".join(f"{show_memory(nbytes):>9}" for nbytes in sizes)
            + (f"{more['recomputed']:11.1%}" if more else "")
        )

    trial.run(TILERT, TINY_SIDE, options.limit)  # compiling kernels would swell the baseline
    idle = trial.run(TILERT, TINY_SIDE, options.limit).peak_bytes
    for limit in [options.limit, *[ROOMY] * trial.case.compared]:
        plan, outcome = trial.plan(limit), trial.run(TILERT, trial.side, limit)
        figures = {"planned_bytes": plan.peak_bytes, "disk_bytes": plan.disk_bytes}
        growth = outcome.peak_bytes - idle
        add(
            f"{TILERT} {limit}", outcome, growth_bytes=growth, **figures, recomputed=plan.recomputed
        )
    for peer in (ONNX_RUNTIME, OPENVINO) if trial.case.compared and options.peers else ():
        with report.attempt(f"{name} in {peer}"):
            add(peer, trial.run_peer(peer))


def planning_seconds(options: Namespace) -> float:
    settings = {"workers": options.workers, "memory_limit": options.limit}
    with tilert.Session(WORKLOADS["unet"](), **settings) as session:
        start = perf_counter()
        session.plan((1, 3, PLANNED_SIDE, PLANNED_SIDE))
        return perf_counter() - start


def draw(figure: Any, rows: list[dict[str, Any]]) -> None:
    figure.set_size_inches(10, 1.2 + 0.3 * len(rows))
    labels = [f"{row['case']}, {row['engine']}" for row in rows]
    colours = ["C0" if row["engine"].startswith(TILERT) else "C7" for row in rows]
    memory, time = figure.subplots(1, 2, sharey=True)
    memory.barh(labels, [row["peak_bytes"] / 2**20 for row in rows], color=colours, log=True)
    time.barh(labels, [row["seconds"] for row in rows], color=colours)
    memory.set_xlabel("peak MiB")
    time.set_xlabel("seconds")
    memory.invert_yaxis()


def main() -> None:
    arguments = parser(__doc__, [*CASES, "planning"])
    arguments.set_defaults(rounds=1)
    arguments.add_argument("--shrink", type=count, default=1, help="divides every input's sides")
    arguments.add_argument("--limit", default="256MiB")
    arguments.add_argument("--workers", type=count, default=2, help="or a peer's threads")
    arguments.add_argument("--folder", default=disk_backed_folder(), help="for inputs and outputs")
    arguments.add_argument("--no-peers", dest="peers", action="store_false")
    options, report, extras = arguments.parse_args(), Report("memory"), {}
    headings = "seconds", "ns/cell", "peak MiB", "growth", "planned", "disk"
    print(f"{'case':14}{'side':>6}  {'engine':16}{''.join(f'{x:>9}' for x in headings)} recomputed")
    for name in (name for name in options.only if name in CASES):
        with report.attempt(name), tempfile.TemporaryDirectory(dir=options.folder) as folder:
            run_case(report, name, Trial(CASES[name], Path(folder).absolute(), options), options)
    if "planning" in options.only:
        with report.attempt("planning"):
            seconds = extras["planning_seconds"] = planning_seconds(options)
            print(f"planning unet for {PLANNED_SIDE:,} a side takes {seconds:.2f} s")
    report.finish(draw, **extras)


if __name__ == "__main__":
    main()
