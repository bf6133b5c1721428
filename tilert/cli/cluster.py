"""`--scheduler`: Dask is imported only when it is given."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from tilert import storage
from tilert.cli.console import counted, say
from tilert.errors import InputError
from tilert.runtime.ports import Input
from tilert.session import Session
from tilert.session.destinations import FileDestination
from tilert.storage.chunked import Chunks


class Cluster(ExitStack):
    def __init__(self, address: str) -> None:
        super().__init__()
        try:
            from tilert.dask.cluster import Connection
        except ImportError as error:
            raise InputError(f"--scheduler: {error}") from None
        self._connection = self.enter_context(Connection(address))

    def run(
        self, session: Session, inputs: Mapping[str, Input], into: Mapping[str, FileDestination]
    ) -> str:
        """Returns words for what computed it."""
        sources: dict[str, Path] = {}
        for name, value in inputs.items():
            if not isinstance(value, Chunks) or value.path is None:
                raise InputError(f'--scheduler reads Zarr arrays, and input "{name}" is not one')
            sources[name] = value.path
        targets = {name: entry.path for name, entry in into.items()}
        if set(targets) != {port.name for port in session.outputs} or not all(
            map(storage.is_zarr, targets.values())
        ):
            raise InputError("--scheduler only writes Zarr arrays: pass -o NAME.zarr, no --labels")
        if not self._connection.workers():
            say("waiting for a worker to join the cluster; `dask worker ADDRESS` starts one")
        self._connection.run(session, sources, targets)
        return counted(self._connection.workers(), "Dask worker")
