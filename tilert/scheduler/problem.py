"""What is to be planned: a graph, and the machine that it is to run on."""

from collections.abc import Hashable
from math import inf
from typing import Any, NamedTuple

from tilert.forking import cached_property
from tilert.graph.core import Graph, Value, ancestors
from tilert.jit.isa import Isa
from tilert.scheduler import order
from tilert.scheduler.aliases import own_outputs
from tilert.scheduler.chain import NodeInfo
from tilert.scheduler.cost import Budget
from tilert.scheduler.memo import node_info
from tilert.scheduler.node_cuts import uncut
from tilert.sizes import current, formula_key, map_sizes

SECONDS_WORTH_A_WORKER = 300e-6
"""A small run gets one worker for each so many seconds of work. Waking one and hearing back takes
about a third of that."""
BYTES_WORTH_A_WORKER = 16 << 20
"""Unless the user names a count, a run gets at most one worker for so many bytes of its limit."""


class Target(NamedTuple):
    """The machine and the limits that a plan is for."""

    workers: int
    isa: Isa | None = None
    """The instruction set, or None for NumPy kernels."""
    max_tile_elements: int | None = None
    min_workers: int | None = None
    """If set, a small run takes fewer than `workers`, down to this many."""
    memory_limit: float = inf
    caches: tuple[int, int] = (1 << 20, 16 << 20)
    """The bytes of a core's own cache, and of the shared one."""
    cores: int | None = None
    """How many workers can run at once, if that is known."""
    streams: bool = False
    """Whether the graph reads or writes chunks, whose buffers leave its chains short of room."""
    writes_early: bool = False
    """Whether the outputs should be written all along, since a run that is killed keeps no more."""

    def workers_for(self, seconds: float) -> int:
        """As many as the user asked for, or else as many as the work and the memory are worth."""
        if self.min_workers is None:
            return self.workers
        useful = seconds / SECONDS_WORTH_A_WORKER
        affordable = max(self.memory_limit / BYTES_WORTH_A_WORKER, 1)
        return max(
            self.min_workers, int(min(useful, affordable, self.workers)) if useful >= 2 else 0
        )


class SchedulingProblem:
    """A graph and a Target, with what every candidate plan needs to know of them."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph, self.target = graph, target
        self.outputs = own_outputs(graph)
        self.values = ancestors(self.outputs)
        self.computed = [x for x in self.values if x.is_computed]
        self._infos: dict[Value, NodeInfo] = {}
        self._flexible_infos: dict[Hashable, NodeInfo] = {}
        self.is_flexible = graph.sizes is not None and not graph.sizes.is_fixed
        """Whether the graph has free sizes, so that its plan must serve a range of shapes."""
        self.workers = self._worker_count()
        self.estimates: dict[Budget, Any] = {}
        """What the chain search has found out under each budget."""
        self.is_frugal = False
        """Whether `depth_first` is the order that frees memory soonest. See `order.py`."""

    def info(self, value: Value) -> NodeInfo:
        """The node at the shape at hand, for which all choices are made."""
        if value not in self._infos:
            node: Any = value.op, (value.spec, *value.input_specs)
            op, specs = map_sizes(current, node) if self.is_flexible else node
            self._infos[value] = node_info(op, specs, self.target.isa is not None)
        return self._infos[value]

    def flexible_info(self, value: Value) -> NodeInfo:
        """The node with its Sizes. Equal nodes share one, as the layers of a model do."""
        assert value.op is not None
        specs, plain = (value.spec, *value.input_specs), self.info(value)
        if (key := (plain, formula_key((value.op, specs)))) not in self._flexible_infos:
            self._flexible_infos[key] = NodeInfo(value.op, specs, plain.native)
        return self._flexible_infos[key]

    @cached_property
    def depth_first(self) -> list[Value]:
        """The computed values, in an order in which each follows close on its inputs."""
        return order.depth_first(self.computed, self.outputs, frugal=self.is_frugal)

    def varied(self, graph: Graph) -> "SchedulingProblem":
        """The problem for a graph that computes the same, with the order that saves memory."""
        other = SchedulingProblem(graph, self.target)
        other.workers, other.estimates, other.is_frugal = self.workers, self.estimates, True
        return other

    def parallelism(self, workers: int) -> int:
        """For how many of `workers` the jobs are cut: at least one.

        NumPy tiles are too dear to make more of them for workers that share a core. A custom
        operator may wait for something, and leave its core to another worker meanwhile.
        """
        if self.target.isa is None and self.target.cores and not self.has_custom_op:
            workers = min(workers, self.target.cores)
        return max(workers, 1)

    @cached_property
    def has_custom_op(self) -> bool:
        return any(x.op and x.op.untrusted for x in self.computed)

    def _worker_count(self) -> int:
        """Nothing tells how long a custom operator takes, so that gets all workers."""
        if self.target.min_workers is None or self.has_custom_op:
            return self.target.workers
        infos = [self.info(x) for x in self.computed if x.spec.size]
        return self.target.workers_for(sum(uncut(x).seconds - x.speed.call_seconds for x in infos))
