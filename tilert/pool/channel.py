"""The messages between the caller and a worker, and the socket that carries them.

A first run sends Attach for each block, Load, Bind, and then the run's number, which tells the
worker to claim tiles. Whoever finishes the last tile answers FINISHED. A repeated run needs only
those last two messages. They are bare numbers, which take one system call and no pickling.
"""

import errno
import os
import pickle
import selectors
import socket
import struct
import sys
import time
from functools import partial
from math import inf
from typing import Any, NamedTuple

from tilert.forking import cached_property
from tilert.runtime.program import PickledProgram

HEADER = struct.Struct("<q")
"""The first 8 bytes of a message: the length of the pickle that follows, or a bare number
negated."""
RETRY_SECONDS = 1e-3
"""The pause before another attempt to send a descriptor, in which the worker may make room."""

_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0)
"""The flags for sending. They suppress SIGPIPE, so that a dead worker cannot end a calling program
that has restored that signal's default action."""
_yield = getattr(os, "sched_yield", partial(time.sleep, 0))


class Attach(NamedTuple):
    """Asks a worker to map a block or a file. The descriptor follows the message."""

    name: str
    nbytes: int
    writable: bool
    path: str | None = None
    """That of a user's file. A worker opens it on Windows, where no descriptor can be sent."""


class Forget(NamedTuple):
    """Asks a worker to drop these programs and blocks, its last Bind, and its scratch memory."""

    programs: set[int]
    blocks: set[str]
    trims_heap: bool = False
    """Whether it should also give back the freed memory that its allocator keeps."""


class Load(NamedTuple):
    """Asks a worker to load a program under this number. It answers with Loaded."""

    program: int
    worker_program: PickledProgram
    paths: list[str]
    """The caller's import paths, where the modules of custom operators may be."""


class Bind(NamedTuple):
    """Tells a worker which program the next runs are of, and where their buffers lie."""

    program: int
    numbers: bytes
    """Those of the shape, if the plan is flexible."""
    scratch_bytes: int
    blocks: list[str]
    starts: list[int]
    """The block and the first byte of the done bytes, the arena, the spilled tensors, each port."""
    control: str
    """The name of the block that holds the claim word and the finished count."""
    timed: bool


class Share(NamedTuple):
    """Asks a worker that has no driver to compute these tiles, unless they are done already.

    It answers with FINISHED.
    """

    tiles: range


class Park(NamedTuple):
    """Asks a worker to answer with Parked, which it does once it has left the run."""


class Ready(NamedTuple):
    """A worker's first message, once it has started."""


class Loaded(NamedTuple):
    """A worker's answer to Load."""

    program: int


class Parked(NamedTuple):
    """A worker's answer to Park, with the Timings of the calls that it has timed since the last."""

    timings: list[Any]


class Failed(NamedTuple):
    """A worker's report of an error, for the caller to raise."""

    error: Exception
    is_worker_usable: bool
    """True if only a tile failed, so that the worker can serve further runs."""


def encode(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body


def encode_number(number: int) -> bytes:
    """Encodes a positive number as a header alone."""
    return HEADER.pack(-number)


FINISHED = encode_number(1)
"""A worker's answer when it has finished a run's last tile, or a Share."""


class Channel:
    """One end of a connection. It raises EOFError or OSError once the other end is gone."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        connection.settimeout(None)  # This overrides any default that the program has set.
        # On Windows, a pair of sockets is a TCP connection.
        if connection.family in (socket.AF_INET, socket.AF_INET6):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @cached_property
    def _arrivals(self) -> selectors.BaseSelector:
        selector = selectors.DefaultSelector()
        selector.register(self.socket, selectors.EVENT_READ)
        return selector

    def set_timeout(self, seconds: float | None) -> None:
        """Makes sending and receiving raise TimeoutError after `seconds`, or never if None."""
        if seconds != self.socket.gettimeout():
            self.socket.settimeout(seconds)

    def send(self, encoded: bytes, descriptor: int | None = None) -> None:
        """Sends encoded messages, and after them a descriptor if one is given."""
        self.socket.sendall(encoded, _FLAGS)
        if sys.platform != "win32" and descriptor is not None:
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor))
            deadline = time.monotonic() + (self.socket.gettimeout() or inf)
            while time.monotonic() < deadline:
                try:
                    self.socket.sendmsg([b"\0"], [rights], _FLAGS)
                    return
                except OSError as error:
                    # With too little room in the socket for a descriptor, macOS does not wait.
                    if error.errno != errno.EMSGSIZE:
                        raise
                time.sleep(RETRY_SECONDS)
            raise TimeoutError

    def poll(self, seconds: float) -> None:
        """Stays awake until a message comes, for at most `seconds`, giving way to other work."""
        end, arrivals = time.perf_counter() + seconds, self._arrivals
        while not arrivals.select(0) and time.perf_counter() < end:
            _yield()

    def receive(self) -> Any:
        """Waits for the next message. A bare number comes back as an int."""
        (size,) = HEADER.unpack(self._read_exactly(HEADER.size))
        return -size if size < 0 else pickle.loads(self._read_exactly(size))

    def receive_descriptor(self) -> int | None:
        """The descriptor that follows an Attach. It is None on Windows, where blocks go by name."""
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
