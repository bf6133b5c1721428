"""Runs one model on file after file, with a Session for each kind of file that it meets."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from tilert import storage
from tilert.model.base import Model
from tilert.predict.inputs import Feed
from tilert.predict.pipeline import OutputRequest, Pipeline
from tilert.predict.postprocessing import ImageDestination
from tilert.session import Session
from tilert.session.destinations import FileDestination


class Predictor(ExitStack):
    """Makes Sessions with `open_session`, and closes them when it is left."""

    def __init__(self, model: Model, open_session: Callable[[Model], Session]) -> None:
        super().__init__()
        self.model, self._open_session = model, open_session
        self._sessions: dict[object, Session] = {}

    def prepare(
        self, feed: Feed, returned: list[str], files: Mapping[Path, Sequence[str]], scale: float
    ) -> tuple[Session, dict[str, FileDestination]]:
        """The Session that takes `feed.arrays`, and the `into` to run it with.

        The run returns the tensors named in `returned`, and writes those that `files` lists for
        each path. An image file gets clip(round(y * scale)).
        """
        requests, copies = list(map(OutputRequest, returned)), Counter(returned)
        into: dict[str, FileDestination] = {}
        for path, tensors in files.items():
            image_scale = scale if storage.is_image(path) else None
            destination = FileDestination if image_scale is None else ImageDestination
            for tensor in dict.fromkeys(tensors):
                request = OutputRequest(tensor, image_scale, storage.is_tiff(path), copies[tensor])
                requests.append(request)
                into[request.name] = destination(path, tensor)
                copies[tensor] += 1
        if (key := (*feed.preprocessing.items(), *requests)) not in self._sessions:
            session = self._open_session(Pipeline(self.model, feed, requests))
            self._sessions[key] = self.enter_context(session)
        return self._sessions[key], into
