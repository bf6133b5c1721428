"""Messages between the caller and a worker, over a socket.

The two of a repeated run are bare numbers, which take one system call and no pickling. The caller
sends a run's number, to have its tiles claimed; whoever finishes the last one answers FINISHED.
"""

import pickle
import socket
import struct
import sys
from typing import Any, NamedTuple

from tilert.runtime.memory import Extent
from tilert.runtime.program import PickledProgram

HEADER = struct.Struct("<q")
"""The length of a pickle, or a bare number negated."""

_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0)
"""A program that has restored SIGPIPE's default must outlive a worker."""


class Attach(NamedTuple):
    """Map a Block. Its descriptor comes with the message."""

    name: str
    nbytes: int
    writable: bool


class Forget(NamedTuple):
    """It also undoes Bind, and frees the scratch memory."""

    programs: set[int]
    blocks: set[str]


class Load(NamedTuple):
    """Answered with Loaded."""

    program: int
    worker_program: PickledProgram
    paths: list[str]
    """Where the modules of custom operators may be."""


class Bind(NamedTuple):
    """What the next runs are of."""

    program: int
    extents: list[Extent]
    """Those of a Transfer."""
    control: str
    timed: bool


class Share(NamedTuple):
    """Compute those of these tiles that are not done. Answered with FINISHED."""

    tiles: range


class Park(NamedTuple):
    """Answered with Parked, which shows that the worker has left the run."""


class Loaded(NamedTuple):
    program: int


class Parked(NamedTuple):
    timings: list[Any]


class Failed(NamedTuple):
    error: Exception
    is_worker_usable: bool
    """Whether only a tile failed, and the worker can go on."""


def encode(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body


def encode_number(number: int) -> bytes:
    return HEADER.pack(-number)


FINISHED = encode_number(1)


class Channel:
    """Raises EOFError or another OSError once the other end is gone."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        connection.settimeout(None)  # whatever the program's default is
        if connection.family in (socket.AF_INET, socket.AF_INET6):  # a pair on Windows
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def set_timeout(self, seconds: float | None) -> None:
        """After so long, sending or receiving raises TimeoutError."""
        if seconds != self.socket.gettimeout():
            self.socket.settimeout(seconds)

    def send(self, encoded: bytes, descriptor: int | None = None) -> None:
        self.socket.sendall(encoded, _FLAGS)
        if sys.platform != "win32" and descriptor is not None:
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor))
            self.socket.sendmsg([b"\0"], [rights], _FLAGS)

    def receive(self) -> Any:
        (size,) = HEADER.unpack(self._read_exactly(HEADER.size))
        return -size if size < 0 else pickle.loads(self._read_exactly(size))

    def receive_descriptor(self) -> int | None:
        if sys.platform == "win32":
            return None
        _, descriptors, _, _ = socket.recv_fds(self.socket, 1, 1)
        if not descriptors:
            raise EOFError
        return descriptors[0]

    def _read_exactly(self, size: int) -> bytes:
        parts = []
        while size:
            if not (part := self.socket.recv(min(size, 1 << 20))):
                raise EOFError
            parts.append(part)
            size -= len(part)
        return b"".join(parts)
