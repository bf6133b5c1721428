"""Numbered records of any size, which several processes write side by side into one folder.

Each writer appends to a data file of its own, and only then enters the record in the index that
all share. An entry is one small write within one page of the index. So a writer that is killed
leaves at most some bytes that no entry points to, and a record that is written again simply gets a
new entry. Files are open only during a call.
"""

import secrets
from collections.abc import Mapping
from pathlib import Path
from struct import Struct
from typing import Any, Self

_ENTRY = Struct("<QQQ8x")
"""The number of a data file, an offset in it, and a size. Its 32 bytes divide any page."""


class Spool:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._idle: list[int] = []
        """The data files of this very object to which no thread is writing."""

    @classmethod
    def create(cls, folder: Path, count: int) -> Self:
        """Makes the folder, for records with numbers below `count`."""
        folder.mkdir()
        with (folder / "index").open("xb") as index:
            index.truncate(count * _ENTRY.size)
        return cls(folder)

    def __reduce__(self) -> tuple[Any, ...]:
        return Spool, (self._folder,)

    def put(self, records: Mapping[int, bytes]) -> None:
        try:
            name = self._idle.pop()
        except IndexError:
            name = secrets.randbits(64)
        entries = {}
        with (self._folder / f"{name:x}").open("ab") as file:
            for number, data in records.items():
                entries[number] = _ENTRY.pack(name, file.tell(), len(data))
                file.write(data)
        self._idle.append(name)
        with (self._folder / "index").open("r+b", buffering=0) as index:
            for number, entry in entries.items():
                index.seek(number * _ENTRY.size)
                index.write(entry)

    def get(self, number: int) -> bytes:
        with (self._folder / "index").open("rb", buffering=0) as index:
            index.seek(number * _ENTRY.size)
            name, offset, size = _ENTRY.unpack(index.read(_ENTRY.size))
        if not size:
            raise ValueError(f"its tile {number} was never written")
        with (self._folder / f"{name:x}").open("rb") as file:
            file.seek(offset)
            if len(data := file.read(size)) != size:
                raise ValueError(f"its tile {number} was cut off")
        return data
