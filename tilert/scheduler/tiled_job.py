"""A job between its cutting and its placing."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from tilert.graph.core import Value
from tilert.scheduler import cost
from tilert.scheduler.chain import Strips
from tilert.scheduler.plan import TABLE_COPIES
from tilert.scheduler.strips import Tiling
from tilert.scheduler.time_blocks import TimeBlocks


class TiledJob(NamedTuple):
    """A job that has been cut, and whose tensors have no places yet."""

    tensors: Sequence[Value]
    """The job's inputs and then its links, in the order in which a Chain numbers them."""
    links: Sequence[Value]
    strips: Strips
    tiling: Tiling
    tile_seconds: float
    blocks: TimeBlocks | None = None
    """For a sequential operator, the stages that it is divided into."""

    @property
    def views(self) -> list[Value]:
        """The links that have no call."""
        called = {call.link for call in self.tiling.calls}
        return [x for link, x in enumerate(self.links) if link not in called]

    @property
    def shared_bytes(self) -> int:
        """A byte for each tile, and the tables of its blocks."""
        count, tables = (self.blocks.count, self.blocks.table_bytes) if self.blocks else (1, 0)
        return TABLE_COPIES * tables + count * prod(self.strips.grid)

    @property
    def stored(self) -> set[Value]:
        """The stored tensors that it reads or writes."""
        return {*self.tensors[: -len(self.links)], self.links[-1]}

    def seconds(self, budget: cost.Budget) -> float:
        """The time of all its tiles as they are laid out, if the page cache holds what spills.

        A tensor that every tile reads whole, such as weights or keys, streams in beside the
        arithmetic, since the kernel goes through it for each block of rows however it is cut.
        """
        positions, seconds = prod(self.strips.grid) * self.tiling.steps, 0.0
        passes: dict[int, int] = {}
        for _, info, tensors, boxes in self.tiling.calls:
            seconds += boxes[0].cells(positions) * info.element_seconds
            seconds += positions * info.speed.call_seconds
            for number, each in zip(tensors, boxes, strict=True):
                if number not in self.tiling.buffers:
                    passes[number] = max(passes.get(number, 0), each.cells(positions))
        moving = streaming = 0.0
        for number, cells in passes.items():
            spec = self.tensors[number].spec
            price = spec.dtype.itemsize * min(budget.stored_price(spec.nbytes), cost.MEMORY)
            again = cells - spec.size if cells == positions * spec.size else 0
            moving += (cells - again) * price
            streaming += again * price
        return max(seconds, streaming) + moving
