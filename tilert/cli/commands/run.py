"""`tilert run`: runs a model on files, and writes or prints the results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Annotated

from typer import Argument, Exit, Option

from tilert import storage
from tilert.cli.console import FAILED, counted, describe_executor, say, show
from tilert.cli.inputs import assign_files
from tilert.cli.options import Execution, Loading, ModelPath, Scaling
from tilert.cli.outputs import OutputFiles, for_many_runs, for_one_run, wants_folder
from tilert.cli.results import read_labels, scored_output, show_classes, summary
from tilert.errors import InputError, MemoryLimitError
from tilert.model.base import Model
from tilert.prediction.options import Options
from tilert.prediction.predictor import Predictor
from tilert.region import Array
from tilert.scheduler.plan import show_bytes
from tilert.session.session import model_and_settings
from tilert.storage.urls import Location

PATCH_NOTE = "blending overlapping patches; that is not the model's result for the whole input"


@dataclass(frozen=True)
class Steps:
    """How the model is run, and what is made of its results."""

    patch: Annotated[
        str | None,
        Option(
            metavar="SIZE|model", help="Run on patches, such as 256 or 96x96x96, and blend them."
        ),
    ] = None
    overlap: Annotated[
        float | None, Option(help="The share by which patches overlap. Default: 0.25.")
    ] = None
    post: Annotated[
        list[str] | None,
        Option(metavar="STEP", help="After the model: sigmoid, softmax, argmax or threshold:T."),
    ] = None
    dtype: Annotated[
        str | None, Option(metavar="TYPE", help="The stored type. Default: uint8 for an image.")
    ] = None
    out_scale: Annotated[
        float | None,
        Option(
            help="Store integers as clip(round(y * scale)). "
            "Default: the type's largest value, such as 255."
        ),
    ] = None
    keep_alpha: Annotated[
        bool, Option("--keep-alpha", help="Carry an image's alpha over to the result.")
    ] = False
    window: Annotated[
        str | None,
        Option(metavar="y=0:512,x=0:512", help="Compute only this part, in pixels of the input."),
    ] = None


@dataclass(frozen=True)
class Reporting:
    """What becomes of the results."""

    output: Annotated[
        list[str] | None,
        Option(
            "-o",
            "--output",
            metavar="[NAME=]FILE",
            help="The file for an output; for many input files, a folder. "
            "Default: print a summary of each output.",
        ),
    ] = None
    out_format: Annotated[
        str | None,
        Option(
            metavar="SUFFIX",
            help="The format of the files in an output folder. "
            "Default: npy, or npz for several outputs.",
        ),
    ] = None
    resume: Annotated[
        bool, Option("--resume", help="Keep an unfinished Zarr result, and go on from it.")
    ] = False
    dequantize: Annotated[
        bool, Option("--dequantize", help="Give real values for quantised outputs.")
    ] = False
    labels: Annotated[
        Path | None, Option(help="Print the top classes, named by the lines of this file.")
    ] = None
    top: Annotated[int, Option(min=1, metavar="N", help="How many classes --labels prints.")] = 5


def run(
    model: ModelPath,
    files: Annotated[
        list[str] | None,
        Argument(metavar="[NAME=]FILE", help=f"The input files or URLs: {storage.USUAL_SUFFIXES}."),
    ] = None,
    scheduler: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Compute on a running Dask cluster, from Zarr to Zarr."),
    ] = None,
    *,
    reporting: Reporting,
    scaling: Scaling,
    steps: Steps,
    loading: Loading,
    execution: Execution,
) -> None:
    """Run a model on files.

    For a model with one input, several files or a folder run one by one. For example:

    \b
        tilert run unet.onnx slide.tif -o mask.tif --memory-limit 256MiB --pad
    """
    options = Options.checked(**scaling.given(), **vars(steps))
    loaded = loading.open(model, dequantize=reporting.dequantize)
    arguments, outputs = files or [], reporting.output or []
    sources = _series(loaded, arguments, into_folder=wants_folder(outputs))
    with Predictor(loaded, options, execution.session) as predictor:
        runner = _Runner(predictor, reporting, scheduler)
        if options.patch:
            say(PATCH_NOTE)
        if sources:
            targets = for_many_runs(loaded, outputs, reporting.out_format, sources)
            runner.run_series(sources, targets)
        elif reporting.out_format:
            raise InputError("--out-format is for a folder; a file's suffix says its format")
        else:
            given = assign_files(loaded.inputs, arguments)
            runner.run(given, for_one_run(loaded, outputs, given.values()))


def _series(model: Model, arguments: Sequence[str], *, into_folder: bool) -> list[Location]:
    """The files to run one by one. Empty if the arguments make one run."""
    if len(model.inputs) != 1:
        return []
    paths = [assign_files(model.inputs, [x])[model.inputs[0].name] for x in arguments]
    if len(paths) == 1 and not into_folder and not storage.is_folder(paths[0]):
        return []
    found: list[Location] = []
    for path in paths:
        if not (isinstance(path, Path) and storage.is_folder(path)):
            found.append(path)
            continue
        files, others = storage.files_in(path)
        found += files
        for other in others:
            say(f"passed over {other}: {'a folder' if other.is_dir() else 'of no known format'}")
    return found


class _Runner:
    """Runs a Predictor here or on a cluster, and tells the user what happens."""

    def __init__(self, predictor: Predictor, reporting: Reporting, address: str | None) -> None:
        self._predictor, self._reporting = predictor, reporting
        self._labels = read_labels(reporting.labels) if reporting.labels else None
        self._cluster = None
        if address is not None:
            try:
                from tilert.dask.cluster import Connection
            except ImportError as error:
                raise InputError(f"--scheduler: {error}") from None
            self._cluster = predictor.enter_context(Connection(address, say))
        self._notes: list[str] = []
        """The notes on the previous run's inputs, which are not repeated."""

    def run_series(self, sources: Sequence[Location], targets: Sequence[OutputFiles]) -> None:
        """Runs the files one by one. A bad file is skipped, and fails the command at the end."""
        skipped = 0
        for source, files in zip(sources, targets, strict=True):
            try:
                self.run({self._predictor.model.inputs[0].name: source}, files, heading=source)
            except (InputError, MemoryLimitError) as error:
                place = "" if str(source) in str(error) else f"{source}: "
                say(f"skipped: {place}{error}")
                skipped += 1
        say(f"ran {len(sources) - skipped:,} of {counted(len(sources), 'file')}")
        if skipped:
            raise Exit(FAILED)

    def run(
        self, sources: Mapping[str, Location], files: OutputFiles, heading: object = None
    ) -> None:
        """One run, from a file for each input. Printed results come under `heading`."""
        printed = self._predictor.model.outputs if self._labels or not files else ()
        targets = [(x, path) for path, names in files.items() for x in dict.fromkeys(names)]
        job = self._predictor.prepare(
            sources,
            [*((port.name, None) for port in printed), *targets],
            resume=self._reporting.resume,
            is_remote=self._cluster is not None,
        )
        session, feed, into, _ = job
        for note in feed.notes if feed.notes != self._notes else ():
            say(note)
        self._notes = feed.notes
        start = perf_counter()
        results: Mapping[str, Array] = {}
        if self._cluster is not None:
            executor = counted(self._cluster.run(session, feed.arrays, into), "Dask worker")
        else:
            plan = session.plan(feed.arrays, into=into)
            if self._labels and plan.complete:  # before any file is replaced
                scored_output(printed, plan.outputs, self._labels)
            if plan.disk_bytes:
                say(f"using {show_bytes(plan.disk_bytes)} of temporary disk space")
            results = session.run(feed.arrays, into=into, progress=True)
            executor = describe_executor(plan, model_and_settings(session)[1].workers)
        say(f"computed by {executor}, in {perf_counter() - start:.3g} s")
        if printed and heading:
            show(f"{heading}:")
        if self._labels:
            show_classes(printed, results, self._labels, self._reporting.top)
        elif printed:
            show("\n".join(summary(port.name, results[port.name]) for port in printed))
        form = "{}" if self._predictor.stores_floats else "clip(round({}))"
        for path, scale in {file.path: file.layout().scale for file in job.files}.items():
            scaling = "" if scale is None else f", as {form.format(f'y * {scale:.10g}')}"
            say(f"wrote {path}{scaling}")
        for file in job.files:
            file.warn_of_losses()
