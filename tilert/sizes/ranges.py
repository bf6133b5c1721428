"""A `range` whose start or length is a free size."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

from tilert.sizes.size import Size, as_size


@dataclass(frozen=True, eq=False)
class FreeRange:
    """A `range` of Sizes. `len` pins its count, while `length` leaves that free."""

    start: int
    count: int
    step: int

    def __bool__(self) -> bool:
        return self.count != 0

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, range | FreeRange):
            return NotImplemented
        if self.step == other.step and self.start == other.start:
            return self.count == length(other)
        is_alike = self.count <= 1 and self.count == length(other)
        return is_alike and (self.count == 0 or self.start == other.start)

    def __getitem__(self, index: Any) -> Any:
        if index in (0, -1) and self:
            return self.start + (self.count - 1) * self.step * -index
        return self._pinned()[index]

    def __len__(self) -> int:
        return int(self.count)

    def __iter__(self) -> Iterator[int]:
        return iter(self._pinned())

    def __hash__(self) -> int:
        return hash(self._pinned())

    def __repr__(self) -> str:
        step = f", {self.step}" * (self.step != 1)
        return f"range({self.start}, {self.start + self.count * self.step}{step})"

    def _pinned(self) -> range:
        return cell_range(int(self.start), int(self.count), self.step)


def cell_range(start: Any, count: Any, step: int = 1) -> range:
    """The range of `count` cells from `start` on."""
    if Size in (type(start), type(count)):
        return cast(range, FreeRange(start, count, int(step)))
    return range(start, start + count * step, step)


def length(cells: range | FreeRange) -> int:
    return cells.count if isinstance(cells, FreeRange) else len(cells)


def sliced_range(extent: int, cut: slice) -> range:
    """Does what `range(extent)[cut]` does."""
    step = 1 if cut.step is None else int(cut.step)
    first, last = (0, extent) if step > 0 else (-1, extent - 1)

    def edge(given: Any, default: int) -> int:
        if given is None:
            return default
        given = as_size(given)
        return max(given + extent, first) if given < 0 else min(given, last)

    if step > 0:
        start, stop = edge(cut.start, first), edge(cut.stop, last)
    else:
        start, stop = edge(cut.start, last), edge(cut.stop, first)
    return cell_range(start, max(-((start - stop) // step), 0), step)
