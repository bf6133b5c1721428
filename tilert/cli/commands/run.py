"""`tilert run`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from math import isfinite
from pathlib import Path
from time import perf_counter
from typing import Annotated

from typer import Argument, Exit, Option

from tilert import storage
from tilert.cli.cluster import Cluster
from tilert.cli.console import FAILED, counted, describe_executor, say, show, warn
from tilert.cli.options import Execution, Loading, ModelPath, Scaling
from tilert.cli.results import read_labels, scored_output, show_classes, summary
from tilert.errors import InputError, MemoryLimitError
from tilert.model.base import Model
from tilert.model.wrappers import Dequantised
from tilert.predict import destinations
from tilert.predict.adapted import Product
from tilert.predict.clipping import ImageEntry
from tilert.predict.feeds import Feed, assign_files, read_files
from tilert.predict.preparing import check_scaling
from tilert.region import Array
from tilert.scheduler.plan import show_bytes
from tilert.session import Session
from tilert.session.destinations import FileDestination


@dataclass(frozen=True)
class Reporting:
    """What becomes of the results."""

    output: Annotated[
        list[str] | None,
        Option("-o", "--output", metavar="[NAME=]FILE", help="A file; for many inputs, a folder."),
    ] = None
    out_format: Annotated[
        str | None,
        Option(metavar="SUFFIX", help="Of the files in a folder. Default: npy, or npz."),
    ] = None
    out_scale: Annotated[float, Option(help="An image is clip(round(y * scale)).")] = 255
    dequantize: Annotated[
        bool, Option("--dequantize", help="Give real values for quantised outputs.")
    ] = False
    labels: Annotated[
        Path | None, Option(help="Print the top classes, named by the lines of this file.")
    ] = None
    top: Annotated[int, Option(min=1, help="How many classes to print.")] = 5


def run(
    model: ModelPath,
    files: Annotated[
        list[str] | None,
        Argument(metavar="[NAME=]FILE", help=f"The inputs: {', '.join(storage.SUFFIXES)}."),
    ] = None,
    scheduler: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Compute on a running Dask cluster, from Zarr to Zarr."),
    ] = None,
    *,
    reporting: Reporting,
    scaling: Scaling,
    loading: Loading,
    execution: Execution,
) -> None:
    """Run a model on files.

    For a model with one input, several files or a folder run one by one.
    """
    check_scaling(scaling)
    if not isfinite(reporting.out_scale):
        raise InputError("--out-scale must be a finite number")
    loaded, arguments, outputs = loading.open(model), files or [], reporting.output or []
    sources = _series(loaded, arguments, into_folder=destinations.wants_folder(outputs))
    with _Runner(loaded, reporting, scaling, execution, scheduler) as runner:
        if sources:
            _run_series(runner, sources)
            return
        if reporting.out_format:
            raise InputError("--out-format is for a folder; a file's suffix says its format")
        given, targets = (
            assign_files(loaded.inputs, arguments),
            destinations.for_one_run(loaded, outputs),
        )
        destinations.refuse_overwriting(given.values(), [targets])
        runner.run(runner.read(given), targets)


def _series(model: Model, arguments: Sequence[str], *, into_folder: bool) -> list[Path]:
    """The files to run one by one. Empty if the arguments make one run."""
    if len(model.inputs) != 1:
        return []
    paths = [assign_files(model.inputs, [x])[model.inputs[0].name] for x in arguments]
    if len(paths) == 1 and not into_folder and not storage.is_folder(paths[0]):
        return []
    return [file for path in paths for file in storage.files_in(path)]


def _run_series(runner: "_Runner", sources: Sequence[Path]) -> None:
    model, reporting = runner.model, runner.reporting
    targets = destinations.for_many_runs(
        model, reporting.output or [], reporting.out_format, sources
    )
    destinations.refuse_overwriting(sources, targets)
    skipped = 0
    for source, files in zip(sources, targets, strict=True):
        try:
            feed = runner.read({model.inputs[0].name: source})
            runner.run(feed, files, heading=source)
        except (InputError, MemoryLimitError) as error:
            say(f"skipped: {error}" if str(source) in str(error) else f"skipped: {source}: {error}")
            skipped += 1
    say(f"ran {len(sources) - skipped:,} of {counted(len(sources), 'file')}")
    if skipped:
        raise Exit(FAILED)


class _Runner(ExitStack):
    """Keeps a Session for each kind of file that it meets."""

    def __init__(
        self,
        model: Model,
        reporting: Reporting,
        scaling: Scaling,
        execution: Execution,
        scheduler: str | None,
    ) -> None:
        super().__init__()
        self.model = Dequantised(model) if reporting.dequantize else model
        self.reporting, self._scaling = reporting, scaling
        self._execution = execution
        self._labels = read_labels(reporting.labels) if reporting.labels else None
        self._cluster = None if scheduler is None else self.enter_context(Cluster(scheduler))
        self._sessions: dict[object, Session] = {}
        self._notes: list[str] = []

    def read(self, files: Mapping[str, Path]) -> Feed:
        return read_files(self.model, files, self._scaling, is_remote=self._cluster is not None)

    def run(self, feed: Feed, files: destinations.Destinations, heading: object = None) -> None:
        for note in feed.notes if feed.notes != self._notes else ():
            say(note)
        self._notes = feed.notes
        printed = self.model.outputs if self._labels or not files else ()
        shown = [Product(port.name) for port in printed]
        written = self._products(files, Counter(port.name for port in printed))
        into = {
            product.name: (FileDestination if product.image_scale is None else ImageEntry)(
                path, product.tensor
            )
            for product, path in written.items()
        }
        session, start = self._session(feed, [*shown, *written]), perf_counter()
        results: Mapping[str, Array] = {}
        if self._cluster is not None:
            executor = self._cluster.run(session, feed.arrays, into)
        else:
            plan = session.plan(feed.arrays, into=into)
            if self._labels and plan.complete:  # before any file is replaced
                scored_output(printed, plan.outputs, self._labels)
            if plan.disk_bytes:
                say(f"using {show_bytes(plan.disk_bytes)} of temporary disk space")
            results = session.run(feed.arrays, into=into, progress=True)
            executor = describe_executor(plan)
        say(f"computed by {executor}, in {perf_counter() - start:.3g} s")
        if printed and heading:
            show(f"{heading}:")
        if self._labels:
            show_classes(printed, results, self._labels, self.reporting.top)
        elif printed:
            show("\n".join(summary(port.name, results[port.name]) for port in printed))
        for path, scale in {path: x.image_scale for x, path in written.items()}.items():
            say(f"wrote {path}" + ("" if scale is None else f", as clip(round(y * {scale:g}))"))
        for entry in into.values():
            for loss in entry.losses() if isinstance(entry, ImageEntry) else ():
                warn(loss)

    def _products(
        self, files: destinations.Destinations, copies: Counter[str]
    ) -> dict[Product, Path]:
        """`copies` counts the outputs that each tensor already is."""
        products = {}
        for path, tensors in files.items():
            scale = self.reporting.out_scale if storage.is_image(path) else None
            for tensor in dict.fromkeys(tensors):
                products[Product(tensor, scale, storage.is_tiff(path), copies[tensor])] = path
                copies[tensor] += 1
        return products

    def _session(self, feed: Feed, products: Sequence[Product]) -> Session:
        key = *feed.preparations.items(), *products
        if key not in self._sessions:
            session = self._execution.session(feed.adapt(self.model, products))
            self._sessions[key] = self.enter_context(session)
        return self._sessions[key]
