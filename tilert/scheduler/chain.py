"""What the scheduler knows of a node, and chains: nodes that one tile runs through in turn."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilert.forking import cached_property
from tilert.jit.kernel import Launch
from tilert.ops.base import Op, TensorSpec
from tilert.ops.footprint import Footprint
from tilert.region import Shape
from tilert.scheduler import cost
from tilert.sizes import holds_sizes, map_sizes


@dataclass(frozen=True, eq=False)
class NodeInfo:
    """An operator on given specs: all that the scheduler knows of a node. Equal nodes share one."""

    op: Op
    specs: tuple[TensorSpec, ...]
    """The shape and type of the output, and then of each input."""
    native: bool
    """Whether native kernels may be used."""

    @cached_property
    def launch(self) -> Launch | None:
        """The node's native kernel. None if it runs in NumPy."""
        usable = self.native and all(spec.size for spec in self.specs)
        launch = self.op.native(*self.specs) if usable else None
        if launch and holds_sizes(self.specs):  # A size that code is specialised on is pinned.
            return launch._replace(kernel=map_sizes(int, launch.kernel))
        return launch

    @cached_property
    def footprints(self) -> tuple[Footprint, ...]:
        return self.op.footprint(*self.specs)

    @cached_property
    def grains(self) -> Shape:
        return self.op.grain(*self.specs)

    @cached_property
    def alignments(self) -> Shape:
        return self.op.alignment(*self.specs)

    @cached_property
    def element_seconds(self) -> float:
        return self.speed.element_seconds(self.op.effort(*self.specs))

    @property
    def speed(self) -> cost.Speed:
        if self.op.untrusted:
            return cost.CUSTOM
        return cost.NATIVE if self.launch else cost.NUMPY

    @property
    def out(self) -> TensorSpec:
        return self.specs[0]

    def compute_seconds(self, cells: Any, sizes: Sequence[Any], calls: Any = 1) -> Any:
        """The time to compute so many cells in tiles of these sizes, without their traffic."""
        arithmetic = cells * cost.idle_lanes(sizes, self.out) * self.element_seconds
        return arithmetic + calls * self.speed.call_seconds

    def temporaries(self, tiles: list[TensorSpec]) -> int:
        """The private bytes that its kernel needs for tiles of these specs."""
        return self.launch.workspace if self.launch else self.op.temporaries(*tiles)


class Link(NamedTuple):
    """A node of a chain."""

    info: NodeInfo
    sources: tuple[int, ...]
    """The numbers of the tensors that it reads. The chain's inputs come first, then each link."""


class Chain(NamedTuple):
    """Nodes of which only the last one's output is stored. A lone node is a chain of one link."""

    inputs: int
    """How many stored tensors it reads."""
    links: tuple[Link, ...]


class Strips(NamedTuple):
    """How a chain's output is cut. Within a tile, the worker advances along `axis` by `step`."""

    grid: Shape
    axis: int = 0
    step: int = 0
    """The rows of a step, or 0 if a tile is computed all at once."""
