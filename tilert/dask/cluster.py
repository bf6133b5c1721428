"""Runs a model from Zarr to Zarr, on a cluster that is already running."""

from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from distributed import Client, KilledWorker
from distributed.comm.core import CommClosedError

from tilert.dask.arrays import run
from tilert.dask.stores import write_zarr
from tilert.errors import InputError, WorkerError
from tilert.session import Session

CONNECT_SECONDS = 5.0


class Connection(ExitStack):
    """It is made when it is first needed."""

    def __init__(self, address: str) -> None:
        super().__init__()
        self._address = address

    def workers(self) -> int:
        with _explaining_losses():
            return len(self._client.nthreads())

    def run(self, session: Session, inputs: Mapping[str, Path], into: Mapping[str, Path]) -> None:
        results = run(session, inputs)
        with _explaining_losses():
            write_zarr({path: results[name] for name, path in into.items()}, self._client)

    @cached_property
    def _client(self) -> Any:
        try:
            client = Client(self._address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"cannot reach a Dask scheduler at {self._address} ({error}). "
                "`dask scheduler` starts one, and prints its address."
            ) from None
        self.callback(client.close)
        return client


@contextmanager
def _explaining_losses() -> Iterator[None]:
    try:
        yield
    except KilledWorker as error:
        raise WorkerError(f"{error} If they ran out of memory, lower --memory-limit.") from error
    except (CommClosedError, CancelledError) as error:
        raise WorkerError(f"the Dask scheduler gave up the run, or was lost: {error}") from error
