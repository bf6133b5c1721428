"""A Zarr store that reads by URL. This module imports zarr, so it is imported only when needed."""

import asyncio
import errno
from collections.abc import Iterable
from typing import Any, NoReturn

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype, default_buffer_prototype

from tilert.errors import InputError
from tilert.storage.urls import Url


class UrlStore(Store):
    """The folder of one array or group. It holds no connection, so it can be pickled.

    Zarr reads what a store lacks as fill values. So this one reports a file as missing only if the
    server says that it is, and the folder's metadata `document` is still there.
    """

    supports_writes = False
    supports_deletes = False
    supports_listing = False
    supports_partial_writes = False

    def __init__(self, url: Url, document: str) -> None:
        super().__init__(read_only=True)
        self.url, self._document = url, document

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UrlStore) and self.url == other.url

    def __str__(self) -> str:
        return str(self.url)

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        data = await asyncio.to_thread(self._read, key, *_bounds(byte_range))
        return None if data is None else prototype.buffer.from_bytes(data)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return await asyncio.gather(*(self.get(key, prototype, part) for key, part in key_ranges))

    async def exists(self, key: str) -> bool:
        return await self.get(key, default_buffer_prototype(), RangeByteRequest(0, 1)) is not None

    def _read(self, key: str, start: int, stop: int | None) -> bytes | None:
        try:
            data = (self.url / key).read_bytes(start, stop)
        except FileNotFoundError:
            # A read from the middle of a shard follows that of its index, so the shard was there.
            if start > 0 or not self._is_there():
                raise OSError(errno.EIO, "it was removed while it was read") from None
            return None
        if not data or (stop is not None and len(data) != stop - start):
            raise OSError(errno.EIO, f"its file {key} is cut off")
        return data

    def _is_there(self) -> bool:
        try:
            return bool((self.url / self._document).read_bytes())
        except FileNotFoundError:
            return False

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise InputError("a folder that is named by a URL can be neither listed nor written")

    set = delete = list = list_prefix = list_dir = _refuse


def _bounds(part: ByteRequest | None) -> tuple[int, int | None]:
    """The bytes that Zarr asks for, as the start and the stop of a slice."""
    if part is None:
        return 0, None
    if isinstance(part, RangeByteRequest):
        return part.start, part.end
    return (part.offset if isinstance(part, OffsetByteRequest) else -part.suffix), None
