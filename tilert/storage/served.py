"""Lets workers use an array that cannot leave the calling process, such as an open dataset.

A thread of the caller reads and writes it for them, over a local socket that takes a secret key.
"""

import secrets
import threading
from contextlib import suppress
from typing import Any, Self

import numpy as np

from tilert import forking
from tilert.errors import InputError
from tilert.region import Array
from tilert.storage.boxes import Box

BACKLOG = 1024
"""How many workers may wait for an answer at once."""

_locks = [threading.Lock()]
"""One request is served at a time, since the library behind two arrays may not be thread-safe."""
forking.in_child(lambda: _locks.append(threading.Lock()))


class Served:
    """Stands for `array`. Within its `with` block, its pickle is a proxy for other processes."""

    def __init__(self, array: Any) -> None:
        self._array, self._key = array, secrets.token_bytes(32)
        self._listener: Any = None
        self._is_closing = False

    def __getitem__(self, box: Box) -> Array:
        return np.asarray(self._array[box])

    def __setitem__(self, box: Box, cells: Array) -> None:
        self._array[box] = cells

    def __reduce__(self) -> tuple[Any, ...]:
        if self._listener is None:
            from multiprocessing.connection import Listener

            self._listener = Listener(backlog=BACKLOG, authkey=self._key)
            self._thread = threading.Thread(target=self._serve, name="tilert-array", daemon=True)
            self._thread.start()
        return _Proxy, (self._listener.address, self._key)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Waits for the request under way, so that the array is not touched afterwards."""
        if self._listener is not None:
            from multiprocessing.connection import Client

            self._is_closing = True
            with suppress(OSError):
                Client(self._listener.address).close()  # This ends the thread's wait.
            self._thread.join()

    def _serve(self) -> None:
        from multiprocessing import AuthenticationError

        with self._listener:
            while not self._is_closing:
                # A worker may die at any point of a request.
                with suppress(EOFError, OSError, AuthenticationError):
                    with self._listener.accept() as connection:
                        connection.send(self._answer(*connection.recv()))

    def _answer(self, box: Box, cells: Array | None) -> Array | str | None:
        """The cells that were asked for, None for a write, or the text of an error."""
        try:
            with _locks[-1]:
                if cells is None:
                    return self[box]
                self[box] = cells
        except Exception as error:
            return str(error) or type(error).__name__
        return None


class _Proxy:
    """A Served array in another process."""

    def __init__(self, address: Any, key: bytes) -> None:
        self._address, self._key = address, key

    def __getitem__(self, box: Box) -> Any:
        return self._ask(box, None)

    def __setitem__(self, box: Box, cells: Array) -> None:
        self._ask(box, cells)

    def _ask(self, box: Box, cells: Array | None) -> Any:
        from multiprocessing.connection import Client

        with Client(self._address, authkey=self._key) as connection:
            connection.send((box, cells))
            if isinstance(answer := connection.recv(), str):
                raise InputError(answer)
        return answer
