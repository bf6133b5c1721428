"""Reading FlatBuffers that may be damaged. Nothing is read without a check of its bounds."""

from mmap import mmap
from struct import Struct
from typing import Any

import numpy as np

from tilert.errors import ModelError
from tilert.region import Array

SHARING = 8
"""How often a file's bytes may be decoded, on average. Tables may share their parts, so without
a bound a small file could unfold into a huge one."""

_SCALARS = {code: Struct("<" + code) for code in "?bBhHiIqQfd"}


class Flatbuffer:
    def __init__(self, data: bytes | mmap) -> None:
        self._data = data
        self._allowance = SHARING * len(data)

    def root(self) -> "Table":
        return Table(self, self.follow(0))

    def scalar(self, position: int, code: str) -> Any:
        """`code` is one of the `struct` module's."""
        layout = _SCALARS[code]
        self._check(position, layout.size)
        return layout.unpack_from(self._data, position)[0]

    def follow(self, position: int) -> int:
        """Where the offset at `position` points."""
        return position + int(self.scalar(position, "I"))

    def view(self, position: int, count: int, code: str) -> Array:
        dtype = np.dtype("<" + code)
        self._check(position, count * dtype.itemsize)
        return np.frombuffer(self._data, dtype, count, position)

    def spend(self, size: int) -> None:
        """Accounts for `size` bytes that are about to be decoded."""
        self._allowance -= size
        if self._allowance < 0:
            raise ModelError("the TFLite file is damaged: its tables overlap")

    def _check(self, position: int, size: int) -> None:
        if not 0 <= position <= len(self._data) - size:
            raise ModelError(
                f"the TFLite file is damaged or cut off: it has {len(self._data):,} bytes, "
                f"but refers to byte {position + size:,}"
            )


class Table:
    """A record whose fields are known by their slots, counted from 0. Any may be absent."""

    def __init__(self, file: Flatbuffer, position: int) -> None:
        self.file = file
        layout = position - file.scalar(position, "i")
        count = max(0, file.scalar(layout, "H") // 2 - 2)
        file.spend(4 + count)
        offsets = file.view(layout + 4, count, "H").tolist()
        self.slots = {slot: position + offset for slot, offset in enumerate(offsets) if offset}
        """The position of each field that is present."""

    def scalar(self, slot: int, code: str) -> Any:
        """0 if it is absent."""
        return self.file.scalar(self.slots[slot], code) if slot in self.slots else 0

    def view(self, slot: int, code: str) -> Array:
        """A vector of numbers, in place. Empty if it is absent."""
        if slot not in self.slots:
            return np.empty(0, code)
        start = self.file.follow(self.slots[slot])
        return self.file.view(start + 4, self.file.scalar(start, "I"), code)

    def vector(self, slot: int, code: str) -> Array:
        """As `view`, for a caller that will go through it."""
        items = self.view(slot, code)
        self.file.spend(items.nbytes)
        return items

    def integers(self, slot: int) -> tuple[int, ...]:
        return tuple(self.vector(slot, "i").tolist())

    def text(self, slot: int) -> str:
        return self.vector(slot, "B").tobytes().decode(errors="backslashreplace")

    def table(self, slot: int) -> "Table | None":
        return Table(self.file, self.file.follow(self.slots[slot])) if slot in self.slots else None

    def tables(self, slot: int) -> list["Table"]:
        offsets = self.vector(slot, "I").tolist()
        start = self.file.follow(self.slots[slot]) + 4 if offsets else 0
        return [Table(self.file, start + 4 * n + offset) for n, offset in enumerate(offsets)]
