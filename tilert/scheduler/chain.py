"""A chain: nodes that one tile runs through, depth first, in its worker's scratch."""

from dataclasses import dataclass
from typing import NamedTuple

from tilert.forking import cached_property
from tilert.jit.kernel import Launch
from tilert.ops.base import Op, TensorSpec
from tilert.ops.footprint import Footprint
from tilert.region import Shape
from tilert.scheduler import cost


@dataclass(frozen=True, eq=False)
class NodeInfo:
    """An operator on given specs: all that the scheduler knows of a node. Equal nodes share one."""

    op: Op
    specs: tuple[TensorSpec, ...]
    """The output's, then the inputs'."""
    native: bool
    """Whether native kernels may be used."""

    @cached_property
    def launch(self) -> Launch | None:
        usable = self.native and all(spec.size for spec in self.specs)
        return self.op.native(*self.specs) if usable else None

    @cached_property
    def footprints(self) -> tuple[Footprint, ...]:
        return self.op.footprint(*self.specs)

    @cached_property
    def grains(self) -> Shape:
        return self.op.grain(*self.specs)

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

    def temporaries(self, tiles: list[TensorSpec]) -> int:
        """The private bytes that its kernel needs for tiles of these specs."""
        return self.launch.workspace if self.launch else self.op.temporaries(*tiles)


class Link(NamedTuple):
    info: NodeInfo
    sources: tuple[int, ...]
    """Tensors are numbered: the chain's inputs first, then each link's output."""


class Chain(NamedTuple):
    """Only its last link's output is stored. A lone node is a chain of one link."""

    inputs: int
    links: tuple[Link, ...]


class Strips(NamedTuple):
    """How a chain's output is cut. Within a tile, the worker advances along `axis` by `step`."""

    grid: Shape
    axis: int = 0
    step: int = 0
    """0 for all at once."""
