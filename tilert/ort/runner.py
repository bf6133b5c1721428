"""Runs a model on a `tilert.Session`, with ONNX Runtime's feeds, options and errors."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any, Self
from weakref import finalize

from tilert.errors import InputError, TilertError
from tilert.forking import cached_property
from tilert.model.arguments import Outputs, by_port, listed_names
from tilert.ort import faults
from tilert.ort.description import Description
from tilert.ort.exceptions import Fail, also
from tilert.ort.feeds import Feeds, without_ranks
from tilert.ort.loading import load_model
from tilert.ort.options import RunOptions, SessionOptions
from tilert.ort.profiling import Profiler, TimedSession
from tilert.ort.saving import save_model
from tilert.region import Array
from tilert.runtime.context import RunCancelled, cancelled_when
from tilert.session import Session


class Runner:
    """All of an InferenceSession that needs the rest of tilert to be imported."""

    def __init__(
        self, session: Session, options: SessionOptions, profiler: Profiler | None = None
    ) -> None:
        self.session, self.model, self.profiler = session, session._model, profiler
        self._options, self._feeds = options, Feeds(self.model)
        self._variants: dict[tuple[str, ...], Session] = {}
        """A further Session for each set of declared scalars that have been fed with axes."""
        if profiler:
            finalize(self, profiler.finish)

    @classmethod
    def open(cls, source: Any, options: SessionOptions, settings: Mapping[str, Any]) -> Self:
        """Loads a model, and writes the file that the options ask for."""
        profiler = Profiler(options.profile_file_prefix) if options.enable_profiling else None
        try:
            with profiler.recording("session_initialization") if profiler else nullcontext():
                model = load_model(source, options, settings)
                session = (TimedSession if profiler else Session)(model, **settings)
        except TilertError as error:
            raise also(faults.of_load(error, source), error) from error.__cause__
        try:
            if options.optimized_model_filepath:
                save_model(model, options)
        except TilertError as error:
            raise also(Fail, error) from error.__cause__
        return cls(session, options, profiler)

    @cached_property
    def description(self) -> Description:
        return Description(self.model, self._options)

    def run(
        self,
        output_names: Any,
        feed: Any,
        run_options: RunOptions | None,
        into: Mapping[str, Array] | None = None,
    ) -> list[Array]:
        """The outputs in the order of their names, or all of them if there are no names."""
        session, converted = self.session, feed
        try:
            names = listed_names(output_names) if output_names else None
            if type(feed) is dict or isinstance(feed, Mapping):
                converted = self._feeds.converted(feed)
                if scalars := self._feeds.shaped_scalars(converted):
                    session = self._variant(scalars)
            if self.profiler:
                with self.profiler.recording("model_run"):
                    outputs = _run(session, converted, names, into, run_options)
            else:
                outputs = _run(session, converted, names, into, run_options)
        except RunCancelled:
            message = "the run was ended, since run_options.terminate is set"
            raise also(Fail, InputError(message)) from None
        except TilertError as error:
            kind = faults.of_run(error, self.model, feed, converted)
            raise also(kind, error) from error.__cause__
        return [outputs[name] for name in names or outputs]

    def require_inputs(self, feed: Mapping[str, Any]) -> None:
        """Raises InputError, which is a ValueError, if the feed leaves out an input."""
        ports = self.model.inputs
        by_port(ports, {port.name: None for port in ports if port.name in feed})

    def _variant(self, scalars: tuple[str, ...]) -> Session:
        if scalars not in self._variants:
            model, settings = without_ranks(self.model, scalars), asdict(self.session._settings)
            self._variants.setdefault(scalars, type(self.session)(model, **settings))
        return self._variants[scalars]


def _run(
    session: Session,
    feed: Any,
    names: list[str] | None,
    into: Mapping[str, Array] | None,
    options: RunOptions | None,
) -> Outputs:
    if options is None:
        return session.run(feed, outputs=names, into=into)
    if options.terminate:
        raise RunCancelled
    with cancelled_when(lambda: options.terminate):
        return session.run(feed, outputs=names, into=into)
