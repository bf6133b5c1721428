"""Files that are named by a URL, and read through fsspec.

A failure to fetch is an OSError with an errno, whose `strerror` says what happened. It is a
FileNotFoundError only if the server itself has said that there is no such file.
"""

import errno
import io
import os
import re
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple, TypeAlias, cast
from urllib.parse import quote, unquote

from tilert.errors import InputError
from tilert.storage.faults import imported

SILENCE_SECONDS = 30.0
"""An HTTP request fails once the server has sent nothing for this long."""
RETRY_SECONDS: tuple[float, ...] = (0.25, 1.0)
"""The pauses before an HTTP request is repeated, if the server was busy or its answer broke off."""
BLOCK_BYTES = 32 << 10
"""A shorter read of a file fetches this much, which covers a TIFF's directory in one request."""
CACHED_BLOCKS = 32
"""An open file keeps this many of the blocks that it fetched last."""
WHOLE_BYTES = 8 << 20
"""A file of up to this size is taken whole from a server that does not send ranges."""
ZARR_DOCUMENTS = ("zarr.json", ".zarray", ".zgroup")
"""The folder of a Zarr array or group holds one of these files."""

_PARTS = re.compile(r"(.*?://)?([^/?#]*@)?([^?#]*)(.*)", re.DOTALL)
"""A URL's scheme, its user and password, its host and path, and its query."""
_BUSY = (429, 500, 502, 503, 504)
_VERSION_KEYS = ("etag", "generation", "mtime", "lastmodified", "last_modified", "created")
"""What fsspec's file systems call the facts that change when a file is written."""


class Span(NamedTuple):
    """Bytes of a file, from the offset `start` on. They may be more than were asked for."""

    data: bytes
    start: int
    file_size: int
    stamp: str


@dataclass(frozen=True)
class Url:
    """It has those attributes of a Path that tell a file's name, and that lead to other files.

    Only `text` has the password and the query, which may be secret. `str` leaves them out.
    """

    text: str

    @property
    def name(self) -> str:
        path = self._parts()[2]
        return PurePosixPath(unquote(path.partition("/")[2]) if self._is_http() else path).name

    @property
    def parent(self) -> "Url":
        scheme, user, path, query = self._parts()
        return Url(scheme + user + (path.rstrip("/").rpartition("/")[0] or path) + query)

    def __truediv__(self, name: str) -> "Url":
        scheme, user, path, query = self._parts()
        name = quote(name) if self._is_http() else name
        return Url(f"{scheme}{user}{path.rstrip('/')}/{name}{query}")

    def open(self, mode: str = "rb") -> IO[bytes]:
        """The file, which fetches only the ranges of bytes that are read."""
        if mode != "rb":
            raise InputError("a URL can only be read")
        return cast(IO[bytes], _File(self))

    def read_bytes(self, start: int = 0, stop: int | None = None) -> bytes:
        """The file's bytes `[start:stop]`. A negative `start` goes with no `stop`."""
        if not self._is_http():
            data: bytes = self._call("cat_file", start=start or None, end=stop)
            return data
        span = _fetch_by_http(self.text, start, stop)
        return span.data[start:stop] if span.start == 0 else span.data

    def span(self, start: int, stop: int) -> Span:
        """The file's bytes from `start` to `stop` at least, or to its end if that comes first."""
        if self._is_http():
            return _fetch_by_http(self.text, start, stop)
        facts = self._call("info")
        versions = [str(facts[key]) for key in sorted(facts) if key.lower() in _VERSION_KEYS]
        data = self.read_bytes(start, min(stop, facts["size"]))
        return Span(data, start, facts["size"], " ".join([str(facts["size"]), *versions]))

    def stamp(self) -> str:
        """A text that changes when the file does: its size, ETag and time of change.

        A Zarr folder has the stamp of its metadata, so a chunk that changes alone goes unnoticed.
        """
        documents = [self / name for name in ZARR_DOCUMENTS]
        is_folder = PurePosixPath(self.name).suffix.lower() in ("", ".zarr")
        errors = []
        for url in [*documents, self] if is_folder else [self, *documents]:
            try:
                return url.span(0, 1).stamp
            except (FileNotFoundError, PermissionError) as error:
                errors.append(error)
        raise errors[0]

    def __str__(self) -> str:
        scheme, _, path, _ = self._parts()
        return scheme + path

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def _parts(self) -> tuple[str, ...]:
        return cast(re.Match[str], _PARTS.match(self.text)).groups("")

    def _is_http(self) -> bool:
        return self.text.lower().startswith(("http://", "https://"))

    def _call(self, method: str, **arguments: Any) -> Any:
        """Calls a method of the URL's file system. Those have no common type of error."""
        fsspec = imported("fsspec", "a URL", "urls")
        try:
            system, path = fsspec.core.url_to_fs(self.text)
            return getattr(system, method)(path, **arguments)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise OSError(errno.ENOENT, "there is no such file") from None
        except Exception as error:
            number = errno.EACCES if isinstance(error, PermissionError) else errno.EIO
            raise OSError(number, str(error) or type(error).__name__) from error


Location: TypeAlias = Path | Url


def location(text: str) -> Location:
    """A URL if the text starts with a scheme, such as `https://`, and else a path."""
    scheme, separator, _ = text.partition("://")
    return Url(text) if separator and scheme.isalnum() else Path(text)


class _File(io.RawIOBase):
    """A file that makes at most one request for each read, and fails if the file has changed."""

    def __init__(self, url: Url) -> None:
        self.name, self._url, self._position = url.name, url, 0
        self._head = url.span(0, BLOCK_BYTES)
        self._blocks: deque[Span] = deque(maxlen=CACHED_BLOCKS)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._head.file_size)[whence]
        if position < 0:
            raise ValueError(f"there is no offset {position} in a file")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        start, end = self._position, self._head.file_size
        stop = end if size is None or size < 0 else min(start + size, end)
        if stop <= start:
            return b""
        span = self._span(start, stop)
        self._position = stop
        return span.data[start - span.start : stop - span.start]

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)

    def _span(self, start: int, stop: int) -> Span:
        for span in (self._head, *self._blocks):
            if span.start <= start and stop <= span.start + len(span.data):
                return span
        span = self._url.span(start, max(stop, start + BLOCK_BYTES))
        if span.stamp != self._head.stamp or span.start + len(span.data) < stop:
            raise OSError(errno.EIO, "it changed while it was read; run again once it is written")
        if len(span.data) <= BLOCK_BYTES:
            self._blocks.append(span)
        return span


def _fetch_by_http(text: str, start: int, stop: int | None) -> Span:
    """Makes a request in fsspec's session, which has the user's settings for fsspec.

    The methods of fsspec itself do not serve: they take a whole file for the range that was asked
    for, and report a server that is down as a missing file.
    """
    fsspec, aiohttp = (imported(name, "a URL", "urls") for name in ("fsspec", "aiohttp"))
    system = fsspec.filesystem("http")

    def attempt() -> Span:
        try:
            span: Span = fsspec.asyn.sync(system.loop, _request, system, text, start, stop)
        except TimeoutError:
            cause = f"the server sent nothing for {SILENCE_SECONDS:g} seconds"
            raise OSError(errno.ETIMEDOUT, cause) from None
        except aiohttp.ClientConnectorCertificateError as error:
            cause = f"the server's certificate is not trusted: {error.certificate_error}"
            raise OSError(errno.EIO, cause) from None
        except aiohttp.ClientConnectorError as error:
            is_refused = isinstance(error.os_error, ConnectionRefusedError)
            cause = "the connection was refused" if is_refused else str(error.os_error)
            raise OSError(errno.EHOSTUNREACH, f"the server cannot be reached: {cause}") from None
        except (aiohttp.ClientPayloadError, aiohttp.ClientConnectionError):
            raise OSError(errno.EAGAIN, "the server's answer broke off") from None
        except (aiohttp.InvalidURL, ValueError):
            raise OSError(errno.EINVAL, "it is not a valid URL") from None
        except aiohttp.ClientError as error:
            cause = f"the server's answer cannot be used ({type(error).__name__})"
            raise OSError(errno.EIO, cause) from None
        return span

    for seconds in RETRY_SECONDS:
        with suppress(BlockingIOError):  # This is the OSError of EAGAIN.
            return attempt()
        time.sleep(seconds)
    return attempt()


async def _request(system: Any, text: str, start: int, stop: int | None) -> Span:
    aiohttp, yarl = (imported(name, "a URL", "urls") for name in ("aiohttp", "yarl"))
    headers = dict(system.kwargs.get("headers", {}))
    if is_part := start != 0 or stop is not None:
        last = "" if stop is None else stop - 1
        headers["Range"] = f"bytes={start}" if start < 0 else f"bytes={start}-{last}"
        headers["Accept-Encoding"] = "identity"
    timeout = aiohttp.ClientTimeout(sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS)
    # Escapes stay as they were given, since a signature covers their spelling.
    url = yarl.URL(quote(text, safe="%/:?#[]@!$&'()*+,;="), encoded=True)
    session = await system.set_session()
    options = {"timeout": timeout, **system.kwargs, "headers": headers}
    async with session.get(url, **options) as answer:
        _check_status(answer.status, answer.reason)
        if is_part and answer.status == 200:
            data = await _read_if_small(answer)
        else:
            data = await answer.read()
    first, size = 0, len(data)
    if answer.status == 206:
        first, size = _checked_range(answer.headers.get("Content-Range", ""), start, stop, size)
    versions = (answer.headers.get(key, "") for key in ("ETag", "Last-Modified"))
    return Span(data, first, size, " ".join([str(size), *versions]))


def _check_status(status: int, reason: str | None) -> None:
    if status == 416:
        raise OSError(errno.EIO, "the file on the server is empty or cut off")
    if status not in (200, 206):
        # Some stores answer 400 for a path that lies outside what a signature grants.
        numbers = {400: errno.EACCES, 401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT}
        number = errno.EAGAIN if status in _BUSY else numbers.get(status, errno.EIO)
        raise OSError(number, f"the server answered {status} {reason or ''}".strip())


async def _read_if_small(answer: Any) -> bytes:
    """The whole file, which a server has sent in place of a range."""
    data = bytearray()
    async for piece in answer.content.iter_any():
        data += piece
        if max(len(data), answer.content_length or 0) > WHOLE_BYTES:
            cause = "the server does not answer range requests; download the file first"
            raise OSError(errno.ESPIPE, cause)
    return bytes(data)


def _checked_range(header: str, start: int, stop: int | None, count: int) -> tuple[int, int]:
    """The offset of the `count` bytes that a server sent, and the size of the file."""
    if found := re.fullmatch(r"bytes (\d+)-\d+/(\d+)", header):
        first, size = map(int, found.groups())
        if range(first, first + count) == range(size)[start:stop]:
            return first, size
    raise OSError(errno.EIO, "the server sent other bytes than the range that was asked for")
