"""Runs a model from Zarr to Zarr, on a cluster that is already running."""

import asyncio
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from distributed import Client, KilledWorker, Security, as_completed, futures_of
from distributed.comm.core import CommClosedError, connect

from tilert import __version__
from tilert.dask.arrays import run
from tilert.dask.stores import writing_zarr
from tilert.errors import InputError, TilertError, WorkerError
from tilert.session import Session
from tilert.session.progress import reporting

CONNECT_SECONDS = 5.0


def write_zarr(arrays: Mapping[Path, Any], client: Any, progress: Any = None) -> None:
    """Computes the arrays together. `progress` is as for a Session, in chunks written."""
    with writing_zarr(arrays) as writes, reporting(progress) as report:
        futures = futures_of(client.persist(writes))
        for done, future in enumerate(as_completed(futures, loop=client.loop), 1):
            if future.status != "finished":
                future.result()
            if report:
                report(done, len(futures))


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
        arrays = {path: results[name] for name, path in into.items()}
        with _explaining_losses():
            write_zarr(arrays, self._client, progress=True)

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


async def _greet(address: str) -> None:
    """A Client would wait for ever on a server that is silent, as Dask's own dashboard may be."""
    security = Security().get_connection_args("client")
    (await connect(address, timeout=CONNECT_SECONDS, **security)).abort()


def _check_installations(client: Any) -> None:
    """Otherwise a worker without tilert dies of each task, and the scheduler refuses the graph."""
    question = resolve_name, "tilert:__version__"
    try:
        answers = {"the scheduler": client.run_on_scheduler(*question)}
    except ImportError as error:
        answers = {"the scheduler": error}
    answers |= {f"worker {x}": y for x, y in client.run(*question, on_error="return").items()}
    for place, answer in answers.items():
        if isinstance(answer, str | ImportError) and answer != __version__:
            has = f"has tilert {answer}" if isinstance(answer, str) else f"lacks tilert ({answer})"
            raise InputError(f"{place} {has}: pip install 'tilert[dask]=={__version__}' there")


@contextmanager
def _explaining_losses() -> Iterator[None]:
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
