"""Runs one model on source after source, with a Session for each kind of source that it meets."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from fractions import Fraction
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

from tilert import __version__, storage
from tilert.errors import InputError
from tilert.model.base import Model
from tilert.prediction.destinations import ResultFile
from tilert.prediction.inputs import Feed, read_sources
from tilert.prediction.options import Options
from tilert.prediction.pipeline import Pipeline
from tilert.prediction.preprocessing import MASK
from tilert.prediction.results import Request, Window
from tilert.session import Session
from tilert.session.session import arithmetic, model_and_settings, restart_count
from tilert.storage.format import MASK as MASK_SLOT
from tilert.storage.overlap import find_overlap

KEPT_SESSIONS = 4
"""Each holds a copy of the weights, so a folder of many kinds of files does not keep them all."""

Targets = Sequence[tuple[str, Any]]
"""Tensors of the model, each with its path, its array, or None to have it returned."""


class Job(NamedTuple):
    """One run: `session.run(feed.arrays, into=into)`."""

    session: Session
    feed: Feed
    into: dict[str, Any]
    outputs: list[str]
    """The name of the Session's output for each target."""

    @property
    def files(self) -> list[ResultFile]:
        return [x for x in self.into.values() if isinstance(x, ResultFile) and x.name != MASK_SLOT]


class Predictor(ExitStack):
    """Makes Sessions with `open_session`, and closes them when it is left."""

    def __init__(
        self, model: Model, options: Options, open_session: Callable[[Model], Session]
    ) -> None:
        super().__init__()
        self.model, self._options, self._open_session = model, options, open_session
        self._sessions: dict[object, tuple[Session, Pipeline]] = {}
        self.callback(self._close_sessions, 0)

    @property
    def stores_floats(self) -> bool:
        return self._options.dtype is not None and self._options.dtype.kind == "f"

    def prepare(
        self,
        sources: Mapping[str, Any],
        targets: Targets,
        *,
        resume: bool = False,
        is_remote: bool = False,
    ) -> Job:
        """Opens a source for each input. `is_remote` says that a cluster will do the run."""
        paths = [Path(x) if isinstance(x, str | os.PathLike) else None for _, x in targets]
        for file in filter(None, paths):
            storage.check_destination(file)
        if resume and not (len(paths) == 1 and paths[0] and storage.is_zarr(paths[0])):
            raise InputError("--resume is for a run with one result, which is a .zarr or .ome.zarr")
        writes_mask = any(storage.format_of(path).has_masks for path in paths if path)
        feed = read_sources(
            self.model, sources, self._options, is_remote=is_remote, writes_mask=writes_mask
        )
        _refuse_overwriting(feed, [path for path in paths if path])

        copies, places, outputs = Counter[str](), {}, []
        for (tensor, place), path in zip(targets, paths, strict=True):
            for request in _requests(tensor, path, feed):
                request = request._replace(copy=copies[tensor])
                places[request] = path or place
                outputs += [request.name] * (not request.is_mask)
                copies[tensor] += 1
        session, pipeline = self._session(feed, list(places))
        identity = self._identity(session, feed, targets[0][0]) if resume else None
        into = {request.name: place for request, place in places.items() if place is not None}
        for request, path in places.items():
            if isinstance(path, Path):
                into[request.name] = ResultFile(
                    path,
                    MASK_SLOT if request.is_mask else request.tensor,
                    identity=identity,
                    layout=partial(pipeline.layouts.__getitem__, request.name),
                    feed=feed,
                    is_labels=self._options.gives_labels,
                )
        return Job(session, feed, into, outputs)

    def _session(self, feed: Feed, requests: list[Request]) -> tuple[Session, Pipeline]:
        window = _window(feed, self._options)
        shapes = tuple(x.shape for x in feed.arrays.values()) if window else ()
        key = *feed.preprocessing.values(), feed.traits, *requests, window, shapes
        if (found := self._sessions.pop(key, None)) is None:
            pipeline = Pipeline(self.model, feed, self._options, requests, window)
            found = self._open_session(pipeline), pipeline
        self._sessions[key] = found
        self._close_sessions(KEPT_SESSIONS)
        return found

    def _close_sessions(self, kept: int) -> None:
        while len(self._sessions) > kept:
            self._sessions.pop(next(iter(self._sessions)))[0].close()

    def _identity(self, session: Session, feed: Feed, tensor: str) -> dict[str, str]:
        """All that a result depends on. An unfinished one is resumed only if none has changed."""
        import cloudpickle

        identity = {
            "model": blake2b(cloudpickle.dumps(self.model)).hexdigest(),
            "source": repr([source.identity() for source in feed.sources.values()]),
            "choice of options": repr((tensor, self._options)),
            "arithmetic (tilert's version, kernels or CPU)": f"{__version__} {arithmetic(session)}",
        }
        if self.model.is_random:
            if (seed := model_and_settings(session)[1].seed) is None:
                raise InputError(
                    "the model draws random numbers, so --resume needs --seed: without one, "
                    "the parts of the result would not fit together"
                )
            # The numbers must not depend on how many files were run before this one.
            restart_count(session)
            identity["seed"] = str(seed)
        return identity


def _requests(tensor: str, path: Path | None, feed: Feed) -> list[Request]:
    """What one destination takes: the tensor, and for a georeferenced one perhaps a mask."""
    if path is None or (form := storage.format_of(path)).arrange is None:
        return [Request(tensor)]
    suffix, lead = storage.suffix_of(path), feed.lead
    if lead is None or not (form.has_masks and feed.sources[lead].metadata.is_georeferenced):
        return [Request(tensor, suffix, storage.is_tiff(path) and not suffix.startswith(".ome"))]
    steps = feed.preprocessing[lead]
    has_mask = steps.nodata is not None or any(extra.name == MASK for extra in steps.extras)
    has_mask = has_mask and not steps.arrangement.planes
    return [Request(tensor, suffix), *[Request(tensor, suffix, is_mask=True)] * has_mask]


def _window(feed: Feed, options: Options) -> Window:
    """The user's window in cells of the array that is fed, which `resize` may have stretched."""
    if not options.window:
        return ()
    if feed.lead is None:
        raise InputError("--window needs to know the axes: pass --axes or --model-axes")
    axes, _, planes, is_by_position = feed.preprocessing[feed.lead].arrangement
    axes = axes.replace("b", planes or "b") if is_by_position else axes
    sizes, window = dict(zip(axes, feed.arrays[feed.lead].shape, strict=True)), []
    for axis, *ends in options.window:
        if axis not in sizes and axis not in feed.traits.single_axes:
            raise InputError(f"--window cuts axis {axis}, but the source has the axes {axes}")
        stretch = feed.stretch(axis)
        size = int(sizes.get(axis, 1) * stretch)
        if not (cells := range(size)[slice(*ends)]):
            raise InputError(f"--window holds none of the source's {size} cells along {axis}")
        if axis in sizes:
            window.append((axis, Fraction(cells.start) / stretch, Fraction(cells.stop) / stretch))
    return tuple(window)


def _refuse_overwriting(feed: Feed, paths: list[Path]) -> None:
    """The Session checks this too, but cannot for a file that has been decoded into an array."""
    read = [x.place for x in feed.sources.values() if isinstance(x.place, Path)]
    for path in paths:
        if find_overlap([path], read):
            raise InputError(f"{path} is an input; write the output somewhere else")
