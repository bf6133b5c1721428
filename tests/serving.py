"""A small HTTP server on the loopback interface, for tests of reading by URL."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Event, Thread
from typing import NamedTuple
from urllib.parse import unquote


class Served(NamedTuple):
    """One request, and its answer."""

    path: str
    """Relative to the server's folder."""
    query: str
    status: int
    span: range
    """The offsets of the bytes that were sent."""


class Server(ThreadingHTTPServer):
    """Serves the files in `folder`, and lists none. A test may change its settings at any time."""

    request_queue_size = 64

    def __init__(self, folder: Path, has_ranges: bool) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.has_ranges = folder, has_ranges
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.log: list[Served] = []
        self.fault = lambda path: None
        """Gives for a path an HTTP status, "cut", "shifted", "silent", or None to serve it well."""
        self.closing = Event()

    @property
    def bytes_sent(self) -> int:
        return sum(len(served.span) for served in self.log)


@contextmanager
def serving(folder: Path, has_ranges: bool = True) -> Iterator[Server]:
    """A running server, at which `folder / "a.tif"` is `f"{server.url}/a.tif"`."""
    with Server(folder, has_ranges) as server:
        thread = Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
            thread.join()


class _Handler(BaseHTTPRequestHandler):
    server: Server

    def do_GET(self) -> None:
        target, _, query = self.path.partition("?")
        path = unquote(target).lstrip("/")
        file, fault = self.server.folder / path, self.server.fault(path)
        if fault == "silent":
            self.server.closing.wait()
            return
        status, span, headers = self._answer(file, fault)
        self.server.log.append(Served(path, query, status, span))
        with suppress(ConnectionError):  # A client may hang up once it has seen the headers.
            self.send_response(status)
            for key, value in {"Content-Length": len(span), **headers}.items():
                self.send_header(key, str(value))
            self.end_headers()
            if span:
                with file.open("rb") as opened:
                    opened.seek(span.start)
                    self.wfile.write(opened.read(len(span) // 2 if fault == "cut" else len(span)))

    def _answer(self, file: Path, fault: object) -> tuple[int, range, dict[str, str]]:
        if isinstance(fault, int):
            return fault, range(0), {}
        if ".." in file.parts or not file.is_file():
            return 404, range(0), {}
        stat = file.stat()
        span, headers = range(stat.st_size), {"ETag": f'"{stat.st_mtime_ns}"'}
        asked = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        if not (asked and self.server.has_ranges):
            return 200, span, headers
        first, last = asked.groups()
        span = span[int(first) : int(last) + 1 if last else None] if first else span[-int(last) :]
        span = span[1:] if fault == "shifted" else span
        if not span:
            return 416, span, {}
        return 206, span, headers | {"Content-Range": f"bytes {span[0]}-{span[-1]}/{stat.st_size}"}

    def log_message(self, *arguments: object) -> None:
        """Requests go to the server's `log`, and are not printed."""
