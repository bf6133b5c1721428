"""Messages between the caller and a worker, over a socket."""

import os
import pickle
import socket
import struct
from typing import Any, NamedTuple

from tilert.pool.program import Extent, Shipped

HEADER = struct.Struct("<Q")


class Attach(NamedTuple):
    """Map a Block. Its descriptor comes with the message."""

    name: str
    nbytes: int
    writable: bool


class Forget(NamedTuple):
    programs: list[int]
    blocks: list[str]


class Load(NamedTuple):
    """Answered with Ready."""

    program: int
    image: Shipped


class Run(NamedTuple):
    """Claim tiles. Only the worker that finishes the last one answers, with Ready."""

    program: int
    extents: list[Extent]
    """Those of a Transfer."""
    control: str
    number: int
    timed: bool
    share: range | None = None
    """Compute these tiles instead, and answer in any case."""


class Park(NamedTuple):
    """Answered with Parked, which shows that the worker has left the run."""


class Ready(NamedTuple):
    pass


class Parked(NamedTuple):
    timings: list[Any]


class Failed(NamedTuple):
    error: Exception


def encode(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body


class Channel:
    """Raises EOFError or another OSError once the other end is gone."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    def send(self, encoded: bytes, descriptor: int | None = None) -> None:
        # MSG_NOSIGNAL: a program that has restored SIGPIPE's default must outlive a worker.
        flags = getattr(socket, "MSG_NOSIGNAL", 0)
        self.socket.sendall(encoded, flags)
        if descriptor is not None:
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor))
            self.socket.sendmsg([b"\0"], [rights], flags)

    def receive(self) -> Any:
        (size,) = HEADER.unpack(self._exactly(HEADER.size))
        return pickle.loads(self._exactly(size))

    def receive_descriptor(self) -> int | None:
        if os.name == "nt":
            return None
        _, descriptors, _, _ = socket.recv_fds(self.socket, 1, 1)
        if not descriptors:
            raise EOFError
        return descriptors[0]

    def _exactly(self, size: int) -> bytes:
        parts = []
        while size:
            if not (part := self.socket.recv(min(size, 1 << 20))):
                raise EOFError
            parts.append(part)
            size -= len(part)
        return b"".join(parts)
