"""Gives each stored tensor a buffer and an offset: in the arena while that fits, else on disk."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from math import inf

from tilert.graph.constant import Constant
from tilert.graph.core import Value
from tilert.ops.base import Layout
from tilert.scheduler import arena
from tilert.scheduler.aliases import Aliases
from tilert.scheduler.plan import ARENA, FIRST_PORT, SPILL, Place


class BufferAssignment:
    """The places of a plan's tensors. All start in the arena, and `shrink` spills some to disk."""

    def __init__(
        self,
        aliases: Aliases,
        stages: Sequence[Sequence[Value]],
        ports: Sequence[Value],
        allocate: Callable[[Sequence[arena.Lifetime]], tuple[list[int], int]],
    ) -> None:
        self._homes, self._allocate_offsets = aliases.homes, allocate
        self._ports = {value: (buffer, 0) for buffer, value in enumerate(ports, FIRST_PORT)}
        self.constants: dict[bytes, Constant] = {}
        """The constants that `place` has been asked for, by key."""
        self._lifetimes: dict[Value, arena.Lifetime] = {}
        for number, stage in enumerate(stages):
            for value in stage:
                for tensor in (value, *aliases.sources(value)):
                    self._use(self._homes[tensor].owner, number)
        self.spilled: list[Value] = []
        self.spill_bytes = 0
        self._buffers, self.arena_bytes = self._allocate(ARENA, list(self._lifetimes))

    def shrink(self, arena_bytes: float) -> None:
        """Moves the largest tensors to disk, as few as it takes for the arena to fit."""
        owners = sorted(self._lifetimes, key=lambda owner: -owner.spec.nbytes)

        def fits(count: int) -> bool:
            return self._allocate(ARENA, owners[count:])[1] <= max(arena_bytes, 0)

        count = bisect_left(range(len(owners)), True, key=fits)
        self.spilled = owners[:count]
        kept, self.arena_bytes = self._allocate(ARENA, owners[count:])
        spilled, self.spill_bytes = self._allocate(SPILL, self.spilled)
        self._buffers = kept | spilled

    @property
    def smallest_spilled(self) -> float:
        """The bytes of the smallest tensor on disk."""
        return self.spilled[-1].spec.nbytes if self.spilled else inf

    def place(self, value: Value) -> Place:
        """Where a stored tensor lies: in a constant, an input or output, the arena or the file."""
        owner, layout = self._homes[value]
        if owner.constant is not None:
            self.constants[owner.constant.key] = owner.constant
            return Place(owner.constant.key, layout, value.spec)
        buffer, start = self._ports.get(owner) or self._buffers[owner]
        offset = layout.offset + start // (value.dtype.itemsize or 1)
        return Place(buffer, Layout(offset, layout.strides), value.spec)

    def _use(self, owner: Value, stage: int) -> None:
        """Extends a tensor's lifetime to a stage that reads or writes it."""
        if owner.constant is None and owner not in self._ports:
            first = self._lifetimes[owner].first if owner in self._lifetimes else stage
            self._lifetimes[owner] = arena.Lifetime(owner.spec.nbytes, first, stage)

    def _allocate(
        self, buffer: int, owners: list[Value]
    ) -> tuple[dict[Value, tuple[int, int]], int]:
        offsets, nbytes = self._allocate_offsets([self._lifetimes[owner] for owner in owners])
        return {x: (buffer, offset) for x, offset in zip(owners, offsets, strict=True)}, nbytes
