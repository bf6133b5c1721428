"""Places tensors in one arena, reusing the space of those that are no longer needed."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tilert.region import round_up
from tilert.scheduler.plan import ALIGNMENT
from tilert.sizes import current, largest


class Lifetime(NamedTuple):
    """A tensor's size, and when it is in use."""

    nbytes: int
    first: int
    last: int
    """The stages from the first write to the last read, both included."""


def allocate(lifetimes: Sequence[Lifetime]) -> tuple[list[int], int]:
    """An offset for each tensor, and the arena's size.

    Space is freed only at the end of a stage, so any tile of a stage can be run again.
    """
    born, dead = defaultdict(list), defaultdict(list)
    for tensor, lifetime in enumerate(lifetimes):
        if lifetime.nbytes:
            born[lifetime.first].append(tensor)
            dead[lifetime.last].append(tensor)
    sizes = [round_up(lifetime.nbytes, ALIGNMENT) for lifetime in lifetimes]
    offsets, space = [0] * len(lifetimes), _FreeList()
    for stage in sorted(born.keys() | dead.keys()):
        for tensor in sorted(born[stage], key=sizes.__getitem__, reverse=True):
            offsets[tensor] = space.take(sizes[tensor])
        for tensor in dead[stage]:
            space.release(offsets[tensor], offsets[tensor] + sizes[tensor])
    return offsets, space.size


def allocate_in_slots(lifetimes: Sequence[Lifetime]) -> tuple[list[int], int]:
    """As `allocate`, for free sizes, of which it is not known which fits into another's hole.

    Tensors that are never in use together share a slot, which is as large as the largest of them.
    Of 256 bytes in stages 0-1, 128 in stages 1-2 and 192 in stages 2-3, the first and the last
    share a slot of 256 bytes. The offsets are 0, 256 and 0.
    """
    slots: list[list[int]] = []
    busy: list[int] = []  # For each slot, a bit for each stage in which it is in use.
    for tensor in sorted(range(len(lifetimes)), key=lambda n: -current(lifetimes[n].nbytes)):
        _, first, last = lifetimes[tensor]
        stages = (2 << last) - (1 << first)
        slot = next((n for n, taken in enumerate(busy) if not taken & stages), len(slots))
        if slot == len(slots):
            slots.append([])
            busy.append(0)
        slots[slot].append(tensor)
        busy[slot] |= stages
    offsets, size = [0] * len(lifetimes), 0
    for tensors in slots:
        for tensor in tensors:
            offsets[tensor] = size
        size += round_up(largest(lifetimes[tensor].nbytes for tensor in tensors), ALIGNMENT)
    return offsets, size


class _FreeList:
    """An arena that grows as needed, with the holes that freed tensors have left in it."""

    def __init__(self) -> None:
        self.size = 0
        self._holes: list[tuple[int, int]] = []
        """The start and stop of each, in bytes. They are sorted, and no two touch."""

    def take(self, nbytes: int) -> int:
        """The offset of new space: in the smallest hole that fits, or else at the end."""
        holes = self._holes
        fitting = [
            (stop - start, n) for n, (start, stop) in enumerate(holes) if stop - start >= nbytes
        ]
        if not fitting:
            start = holes.pop()[0] if holes and holes[-1][1] == self.size else self.size
            self.size = start + nbytes
            return start
        index = min(fitting)[1]
        start, stop = holes[index]
        holes[index : index + 1] = [(start + nbytes, stop)] if start + nbytes < stop else []
        return start

    def release(self, start: int, stop: int) -> None:
        holes = self._holes
        index = bisect_left(holes, (start, stop))
        if index < len(holes) and holes[index][0] == stop:
            stop = holes.pop(index)[1]
        if index and holes[index - 1][1] == start:
            index -= 1
            start = holes.pop(index)[0]
        holes.insert(index, (start, stop))
