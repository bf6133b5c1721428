"""The caller's side of the claim protocol, which `runtime/driver.py` explains with an example."""

import sys

from tilert.runtime.driver import RUN_BITS, TILE_BITS, Control
from tilert.runtime.memory import MemoryBlock

_CLAIM, _FINISHED = int(Control.CLAIM), int(Control.FINISHED)
_TOP_BYTE = _CLAIM * 8 + (7 if sys.byteorder == "little" else 0)
"""The offset in bytes of the claim word's most significant byte."""


class Claims:
    """The claim word and the finished count, in a block that the caller shares with all workers."""

    def __init__(self, block: MemoryBlock | None = None) -> None:
        self.block = block or MemoryBlock.in_memory(Control.WORDS * 8)
        self._bytes = self.block.data.data
        self._words = self._bytes.cast("q")
        self._run = 0

    def open(self, first: int, finished: int) -> int:
        """Starts a run at tile `first`, with `finished` tiles done already, and returns its number.

        No worker may be computing a tile at the time. Numbers start at 1, and wrap around.
        """
        self._run = self._run % ((1 << RUN_BITS) - 1) + 1
        self._words[_FINISHED] = finished
        self._words[_CLAIM] = self._run << TILE_BITS | first
        return self._run

    def close(self) -> None:
        """Stops further claims, by making the run's number in the claim word match no run.

        It stores a single byte, so it cannot overwrite a claim that is made at the same moment.
        """
        self._bytes[_TOP_BYTE] = 1

    @property
    def closed(self) -> bool:
        return bool(self._bytes[_TOP_BYTE])

    @property
    def claimed(self) -> int:
        """The number of the next tile to be claimed. All tiles below it are claimed or done."""
        return self._words[_CLAIM] % (1 << TILE_BITS)

    @property
    def finished(self) -> int:
        return self._words[_FINISHED]
