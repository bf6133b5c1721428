"""The caller's side of the words through which workers claim and count tiles."""

import sys

from tilert.runtime.driver import RUN_BITS, TILE_BITS, Control
from tilert.runtime.memory import MemoryBlock

_CLAIM, _FINISHED = int(Control.CLAIM), int(Control.FINISHED)
_TOP_BYTE = _CLAIM * 8 + (7 if sys.byteorder == "little" else 0)


class Claims:
    def __init__(self, block: MemoryBlock | None = None) -> None:
        self.block = block or MemoryBlock.in_memory(Control.WORDS * 8)
        self._bytes = self.block.data.data
        self._words = self._bytes.cast("q")
        self._run = 0

    def open(self, first: int, finished: int) -> int:
        """Offers the tiles from `first` on. Returns the run's number. No worker may hold a tile."""
        self._run = self._run % ((1 << RUN_BITS) - 1) + 1
        self._words[_FINISHED] = finished
        self._words[_CLAIM] = self._run << TILE_BITS | first
        return self._run

    def close(self) -> None:
        """Storing a single byte spoils the run's number, and loses no claim made meanwhile."""
        self._bytes[_TOP_BYTE] = 1

    @property
    def closed(self) -> bool:
        return bool(self._bytes[_TOP_BYTE])

    @property
    def claimed(self) -> int:
        return self._words[_CLAIM] % (1 << TILE_BITS)

    @property
    def finished(self) -> int:
        return self._words[_FINISHED]
