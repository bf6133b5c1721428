"""Runs a model from Zarr to Zarr, on a cluster that is already running."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
from distributed import Client, KilledWorker, Security, as_completed, futures_of
from distributed.comm.core import CommClosedError, connect

from tilert import __version__
from tilert.dask.arrays import run
from tilert.dask.stores import read_chunked, writing_zarr
from tilert.errors import InputError, TilertError, WorkerError
from tilert.forking import cached_property
from tilert.prediction.inputs import extra_name
from tilert.prediction.preprocessing import PERCENTILES
from tilert.runtime.ports import Input
from tilert.session import Session
from tilert.session.destinations import Destinations, FileDestination
from tilert.session.progress import reporting
from tilert.storage import is_zarr
from tilert.storage.chunked import Chunks

CONNECT_SECONDS = 5.0


def write_zarr(arrays: Mapping[Any, Any], client: Any, progress: Any = None) -> None:
    """Computes the arrays together. `progress` is as for a Session, in chunks written."""
    with writing_zarr(arrays) as writes, reporting(progress) as report:
        futures = futures_of(client.persist(writes)) if writes else []  # none are missing
        for done, future in enumerate(as_completed(futures, loop=client.loop), 1):
            if future.status != "finished":
                future.result()
            if report:
                report(done, len(futures))


class Connection(ExitStack):
    """A client of the scheduler at `address`. It connects when it is first needed."""

    def __init__(self, address: str, say: Callable[[str], None]) -> None:
        """`say` gets the remarks that are meant for the user."""
        super().__init__()
        self._address, self._say = address, say

    def run(
        self, session: Session, inputs: Mapping[str, Input], into: Mapping[str, FileDestination]
    ) -> int:
        """Writes every output to its Zarr array. Returns the cluster's number of workers."""
        sources = {name: _lazy(name, x) for name, x in inputs.items()}
        if not all(x.name in into and is_zarr(into[x.name].path) for x in session.outputs):
            raise InputError("--scheduler only writes Zarr arrays: pass -o NAME.zarr, no --labels")
        Destinations(into, list(into), {})  # refuses two outputs for one place
        if not self._workers():
            self._say("waiting for a worker to join the cluster; `dask worker ADDRESS` starts one")
        arrays = {into[name]: result for name, result in run(session, sources).items()}
        with _explaining_failures():
            write_zarr(arrays, self._client, progress=True)
        return self._workers()

    def _workers(self) -> int:
        with _explaining_failures():
            return len(self._client.nthreads())

    @cached_property
    def _client(self) -> Any:
        if not self._address.strip():
            raise InputError("--scheduler takes an address, such as tcp://127.0.0.1:8786")
        try:
            asyncio.run(asyncio.wait_for(_greet(self._address), 2 * CONNECT_SECONDS))
            client = Client(self._address, timeout=CONNECT_SECONDS, set_as_default=False)
        except Exception as error:  # what another kind of server says can cause nearly any
            cause = str(error) or "what answers there is not one"
            raise InputError(
                f"cannot reach a Dask scheduler at {self._address} ({cause}). "
                "`dask scheduler` starts one, and prints its address."
            ) from None
        self.callback(client.close)
        _check_installations(client)
        return client


def _lazy(name: str, cells: Input) -> Any:
    """A Zarr array as a Dask array in its present shape. Percentiles stay as they are."""
    if isinstance(cells, np.ndarray) and name.endswith(extra_name("", PERCENTILES)):
        return cells
    if not (isinstance(cells, Chunks) and hasattr(cells.array, "store")):
        raise InputError(f'--scheduler reads Zarr arrays, and input "{name}" is not one')
    array = read_chunked(cells.array, cells.place if isinstance(cells.place, Path) else None)
    array = array[tuple(0 if size == 1 else slice(None) for size in array.shape)]
    return array[tuple(None if size == 1 else slice(None) for size in cells.shape)]


async def _greet(address: str) -> None:
    """Checks that a scheduler answers at `address`.

    A Client would wait for ever on a server that is silent, as Dask's own dashboard may be.
    """
    security = Security().get_connection_args("client")
    (await connect(address, timeout=CONNECT_SECONDS, **security)).abort()


def _check_installations(client: Any) -> None:
    """Raises unless the scheduler and all workers have this version of tilert.

    A worker without tilert would die of each task, and such a scheduler would refuse the graph.
    """
    question = resolve_name, "tilert:__version__"
    try:
        answers = {"the scheduler": client.run_on_scheduler(*question)}
    except ImportError as error:
        answers = {"the scheduler": error}
    answers |= {f"worker {x}": y for x, y in client.run(*question, on_error="return").items()}
    for place, answer in answers.items():
        if isinstance(answer, str | ImportError) and answer != __version__:
            has = f"has tilert {answer}" if isinstance(answer, str) else f"lacks tilert ({answer})"
            raise InputError(f"{place} {has}: install the client's tilert {__version__} there")


@contextmanager
def _explaining_failures() -> Iterator[None]:
    """Turns whatever Dask raises into a WorkerError that says what happened."""
    try:
        yield
    except KilledWorker as error:
        raise WorkerError(f"{error} If they ran out of memory, lower --memory-limit.") from error
    except (CommClosedError, CancelledError) as error:
        raise WorkerError(f"the Dask scheduler gave up the run, or was lost: {error}") from error
    except TilertError:
        raise
    except Exception as error:
        raise WorkerError(f"the run failed on Dask: {type(error).__name__}: {error}") from error
