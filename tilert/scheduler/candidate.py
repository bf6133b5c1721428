"""One candidate for a plan: for a given choice of chains, all the cuts, stages and places."""

from collections.abc import Sequence
from math import ceil, prod
from typing import NamedTuple

from tilert.errors import MemoryLimitError
from tilert.graph.constant import Constant
from tilert.graph.core import Value
from tilert.scheduler import cost
from tilert.scheduler.aliases import Aliases
from tilert.scheduler.buffers import BufferAssignment
from tilert.scheduler.chain import Chain, Link, Strips
from tilert.scheduler.chain_search import ChosenChain
from tilert.scheduler.node_cuts import choose_cut, uncut
from tilert.scheduler.plan import (
    SCRATCH,
    TABLE_COPIES,
    Call,
    Job,
    Label,
    Place,
    Plan,
    View,
    show_shape,
)
from tilert.scheduler.problem import SchedulingProblem
from tilert.scheduler.stages import assign_stages
from tilert.scheduler.strips import Tiling, lay_out, lay_out_node

MAX_SHARED_STAGE_BYTES = 64 << 20
"""Side by side, jobs hold all their outputs at once. Ones this large fill every worker alone."""
SHARE_SLACK = 3
"""Unlike jobs pack well only in small pieces, so each is cut for more than its share of workers."""
SPILL_RESERVE = 4 << 20
"""Going through a file is not free of memory: it takes page tables, and pages on their way out."""
MAX_TILES = 1 << 26
"""For one node. Its tables and done bytes alone would take gigabytes beyond this."""


class _TiledJob(NamedTuple):
    """A job, without its places."""

    tensors: Sequence[Value]
    """By their numbers in the chain."""
    links: Sequence[Value]
    strips: Strips
    tiling: Tiling
    tile_seconds: float


class CandidatePlan:
    def __init__(
        self, problem: SchedulingProblem, runs: Sequence[ChosenChain], budget: cost.Budget
    ) -> None:
        self._problem, self._budget = problem, budget
        workers, limit, values = problem.workers, problem.target.memory_limit, problem.values
        if runs:
            values = [
                x for x in values if x.op is None or x.constant is not None
            ] + problem.depth_first
        chains = {run.values[-1]: self._cut_chain(run) for run in runs}
        passing = {value for run in runs for value in run.values[:-1]}
        sources = {root: cut.tensors[: -len(cut.links)] for root, cut in chains.items()}
        self._aliases = Aliases(problem.outputs, [x for x in values if x not in passing], sources)
        self._stages = assign_stages(self._aliases, min(MAX_SHARED_STAGE_BYTES, budget.tensor / 2))
        self._cuts = [self._cut_stage(stage, chains) for stage in self._stages.values]

        cuts = [cut for stage in self._cuts for cut in stage]
        self._scratch_bytes = max((cut.tiling.scratch_bytes for cut in cuts), default=0)
        temporaries = max((cut.tiling.temporary_bytes for cut in cuts), default=0)
        self.private_bytes = max(workers, 1) * (self._scratch_bytes + temporaries) + sum(
            TABLE_COPIES * cut.tiling.table_bytes + prod(cut.strips.grid) for cut in cuts
        )
        """All but the arena."""

        ports = [*problem.graph.inputs.values(), *problem.outputs]
        self._places = places = BufferAssignment(self._aliases, self._stages.values, ports)
        self.smallest_limit = self.private_bytes + min(places.arena_bytes, SPILL_RESERVE)
        self.fits = self.smallest_limit <= limit
        if self.fits and self.private_bytes + places.arena_bytes > limit:
            places.shrink(limit - self.private_bytes - SPILL_RESERVE)
        self.spill_bytes, self.smallest_spilled = places.spill_bytes, places.smallest_spilled
        self.peak_bytes = self.private_bytes + places.arena_bytes
        self.peak_bytes += SPILL_RESERVE if self.spill_bytes else 0

    @property
    def seconds(self) -> float:
        """Estimated, for comparing drafts."""
        cuts = (cut for stage in self._cuts for cut in stage)
        info = sum(cut.tile_seconds * prod(cut.strips.grid) for cut in cuts)
        return info + 2 * cost.DISK * sum(owner.spec.nbytes for owner in self._places.spilled)

    def finish(self) -> tuple[Plan, dict[bytes, Constant]]:
        graph, target = self._problem.graph, self._problem.target
        views = (x for x in self._aliases.order if x in self._aliases.waits_for)
        plan = Plan(
            inputs={name: value.spec for name, value in graph.inputs.items()},
            outputs={name: value.spec for name, value in graph.outputs.items()},
            stages=tuple(tuple(map(self._job, stage)) for stage in self._cuts),
            views=tuple(View(_label(x), self._stages.ready[x]) for x in views),
            workers=self._problem.workers,
            kernels=f"native ({target.isa.name})" if target.isa else "numpy",
            arena_bytes=self._places.arena_bytes,
            scratch_bytes=self._scratch_bytes,
            spill_bytes=self.spill_bytes,
            spare_bytes=target.memory_limit - self.peak_bytes,
            peak_bytes=self.peak_bytes,
            disk_bytes=self.spill_bytes,
        )
        return plan, self._places.constants

    def _cut_chain(self, run: ChosenChain) -> _TiledJob:
        inside = set(run.values)
        inputs = dict.fromkeys(x for value in run.values for x in value.inputs if x not in inside)
        tensors = [*inputs, *run.values]
        numbers = {value: number for number, value in enumerate(tensors)}
        links = (
            Link(self._problem.info(x), tuple(numbers[s] for s in x.inputs)) for x in run.values
        )
        strips, _, tile_seconds = run.choice
        tiling = lay_out(Chain(len(inputs), tuple(links)), strips)
        return _TiledJob(tensors, run.values, strips, tiling, tile_seconds)

    def _cut_stage(
        self, values: Sequence[Value], chains: dict[Value, _TiledJob]
    ) -> list[_TiledJob]:
        """Each lone node is cut for its share of the workers. The longest tiles go first."""
        cuts = [chains[value] for value in values if value in chains]
        seconds = {x: uncut(self._problem.info(x)).seconds for x in values if x not in chains}
        total, workers = sum(seconds.values()), self._problem.workers
        for value, own in seconds.items():
            info, share = (
                self._problem.info(value),
                min(workers, ceil(SHARE_SLACK * workers * own / total)),
            )
            cut = choose_cut(
                info, share, self._problem.target.max_tile_elements, self._budget.worker
            )
            if prod(cut.grid) > MAX_TILES:
                raise MemoryLimitError(
                    f"{_label(value)} gives {show_shape(value.shape)} elements, "
                    f"which would take {prod(cut.grid)} tiles; a node may have {MAX_TILES}"
                )
            tiling = lay_out_node(info, cut.grid)
            cuts.append(
                _TiledJob([*value.inputs, value], [value], Strips(cut.grid), tiling, cut.seconds)
            )
        return sorted(cuts, key=lambda cut: -cut.tile_seconds)

    def _job(self, cut: _TiledJob) -> Job:
        buffers = cut.tiling.buffers
        places = [
            Place(SCRATCH, buffers[n], value.spec) if n in buffers else self._places.of(value)
            for n, value in enumerate(cut.tensors)
        ]
        calls = [
            Call(
                _label(cut.links[piece.link]),
                piece.info.op,
                piece.info.launch,
                tuple([places[tensor] for tensor in piece.tensors]),
                piece.boxes,
                piece.shifts_rows,
            )
            for piece in cut.tiling.pieces
        ]
        grid, axis, _ = cut.strips
        return Job(tuple(calls), grid, cut.tile_seconds, axis, cut.tiling.steps)


def _label(value: Value) -> Label:
    if not value.nodes:
        return Label((), "copy", "", (value.shape,), value.shape)
    first, last = value.nodes[0], value.nodes[-1]
    inputs = tuple([x.shape for x in first.inputs if x.constant is None])
    output = last.outputs[0].shape if last.outputs else value.shape
    return Label(tuple([node.name for node in value.nodes]), first.op, first.detail, inputs, output)
