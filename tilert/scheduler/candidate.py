"""One candidate for a plan: for a given choice of chains, all the cuts, stages and places."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from math import ceil, prod

from tilert.errors import MemoryLimitError
from tilert.graph.constant import Constant
from tilert.graph.core import Graph, Value
from tilert.graph.size_tensors import SizeTensor
from tilert.region import Shape
from tilert.scheduler import arena, cost
from tilert.scheduler.aliases import Aliases
from tilert.scheduler.buffers import BufferAssignment
from tilert.scheduler.chain import Chain, Link, NodeInfo, Strips
from tilert.scheduler.chain_search import ChosenChain
from tilert.scheduler.demand import uncropped
from tilert.scheduler.flexible_tiles import lay_out_flexibly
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
    kernels_name,
    show_shape,
)
from tilert.scheduler.problem import SchedulingProblem
from tilert.scheduler.rematerialise import rematerialised
from tilert.scheduler.stages import assign_stages
from tilert.scheduler.strips import Tiling, lay_out, lay_out_node
from tilert.scheduler.tiled_job import TiledJob
from tilert.scheduler.time_blocks import TimeBlocks, in_stages
from tilert.sizes import Size, current, holds_sizes, largest, map_sizes, minimum

MAX_SHARED_STAGE_BYTES = 64 << 20
"""The most bytes that the jobs of one stage write together, since they hold all their outputs at
once. A job that is this large keeps every worker busy alone."""
SHARE_SLACK = 3
"""A job is cut for this many times its share of its stage's workers. Jobs of different lengths
fill the workers evenly only in small tiles."""
SPILL_RESERVE = 4 << 20
"""The bytes of memory that using a spill file takes: page tables, and pages on their way out."""
MAX_HEADROOM = 48 << 20
"""A plan that spills leaves an eighth of the limit free, up to this. Planning and compiling a large
model take memory too, which the allocator may not give back."""
ESTIMATE_SLACK = 1.5
"""A chain may take this many times a worker's budget, which is half of its share of the limit."""
MAX_TILES = 1 << 26
"""The most tiles of one node. Beyond this, its tables and done bytes alone would take gigabytes."""


class CandidatePlan:
    """A plan as far as is needed to tell its memory and time. `finish` builds the winner's Plan."""

    def __init__(
        self, problem: SchedulingProblem, chains: Sequence[ChosenChain], budget: cost.Budget
    ) -> None:
        self.problem, self.budget = problem, budget
        workers, limit, values = problem.workers, problem.target.memory_limit, problem.values
        if chains or problem.is_frugal:
            given = [x for x in values if not x.is_computed]
            values = given + problem.depth_first
        chained = {chain.values[-1]: self._cut_chain(chain) for chain in chains}
        passing = {value for chain in chains for value in chain.values[:-1]}
        sources = {root: job.tensors[: -len(job.links)] for root, job in chained.items()}
        self._stored = [x for x in values if x not in passing]
        # A flexible plan's inputs fit in memory, so it is seldom that workers map their files.
        nestable = set(problem.graph.inputs.values()) if workers and problem.is_flexible else ()
        self._aliases = Aliases(problem.outputs, self._stored, sources, nestable)
        self._stages = assign_stages(self._aliases, min(MAX_SHARED_STAGE_BYTES, budget.tensor / 2))
        self._tilings: dict[tuple[NodeInfo, Shape], Tiling] = {}
        self._jobs = [self._cut_stage(stage, chained) for stage in self._stages.values]

        jobs = self.jobs = [job for stage in self._jobs for job in stage]
        self._scratch_bytes = largest(job.tiling.scratch_bytes for job in jobs)
        temporaries = largest(job.tiling.temporary_bytes for job in jobs)
        spans = {key: nbytes for job in jobs for key, nbytes in job.tiling.tables().items()}
        tables = TABLE_COPIES * sum(spans.values()) + sum(job.shared_bytes for job in jobs)
        self.private_bytes = max(workers, 1) * (self._scratch_bytes + temporaries) + tables
        """All its memory but the arena: the workers' own, the tables, and a byte for each tile."""

        ports = [*problem.graph.inputs.values(), *problem.outputs]
        allocate = arena.allocate_in_slots if problem.is_flexible else arena.allocate
        buffers = BufferAssignment(self._aliases, self._stages.values, ports, allocate)
        self._buffers = buffers
        self.smallest_limit = self.private_bytes + minimum(buffers.arena_bytes, SPILL_RESERVE)
        self.fits = not problem.is_flexible and self.smallest_limit <= limit
        self._headroom = 0.0
        if self.fits and self.private_bytes + buffers.arena_bytes > limit:
            self._headroom = min(limit / 8, MAX_HEADROOM)
            buffers.shrink(limit - self.private_bytes - SPILL_RESERVE - self._headroom)
        self.spill_bytes, self.smallest_spilled = buffers.spill_bytes, buffers.smallest_spilled
        self.largest_spilled = max((x.spec.nbytes for x in buffers.spilled), default=0)
        self.peak_bytes = self.private_bytes + buffers.arena_bytes
        self.peak_bytes += SPILL_RESERVE if self.spill_bytes else 0

    def seconds(self) -> float:
        """The estimated work of all workers together, given where each tensor has come to lie.

        It serves only to compare candidates.
        """
        far = self._on_disk(x for job in self.jobs for x in job.stored)
        computing = sum(job.seconds(self.budget) for job in self.jobs)
        return computing + sum(x.spec.nbytes for x in far) * cost.DISK

    def misjudged(self) -> list[Value]:
        """In each chain that needs far more memory than was estimated, the tensor to blame."""
        return [
            job.tensors[tiling.bulky]
            for job in self.jobs
            if (tiling := job.tiling).bulky is not None
            and tiling.scratch_bytes + tiling.temporary_bytes > ESTIMATE_SLACK * self.budget.worker
        ]

    def rematerialised(self) -> Graph | None:
        """The graph in which cheap tensors are computed again rather than spilled, if any are."""
        links = {job.links[-1]: job.links for job in self.jobs}
        jobs = {x: links.get(x, [x]) for x in self._stored if x.is_computed}
        return rematerialised(self.problem, jobs, set(self._on_disk(jobs)))

    def finish(self) -> tuple[Plan, dict[bytes, Constant]]:
        """The Plan, and the constants that it refers to by key."""
        graph, target = self.problem.graph, self.problem.target
        views = {
            x: self._stages.ready[x] for x in self._aliases.order if x in self._aliases.waits_for
        }
        for number, stage in enumerate(self._jobs):
            views |= {x: number + 1 for job in stage for x in job.views}
        stages = [in_stages([self._placed(job) for job in stage]) for stage in self._jobs]
        numbers = list(accumulate(map(len, stages), initial=0))
        homes, inputs = self._aliases.homes, enumerate(graph.inputs.values())
        nested = [
            (n, x) for n, x in inputs if x in homes and homes[x].owner is not x and x.spec.size
        ]
        weights = [x for x in self._buffers.constants.values() if not isinstance(x, SizeTensor)]
        plan = Plan(
            inputs={name: value.spec for name, value in graph.inputs.items()},
            outputs={name: value.spec for name, value in graph.outputs.items()},
            stages=tuple(stage for blocks in stages for stage in blocks),
            views=tuple(View(_label(x), numbers[stage]) for x, stage in views.items()),
            workers=self.problem.workers,
            kernels=kernels_name(target.isa),
            arena_bytes=self._buffers.arena_bytes,
            scratch_bytes=self._scratch_bytes,
            spill_bytes=self.spill_bytes,
            spare_bytes=max(target.memory_limit - current(self.peak_bytes) - self._headroom, 0),
            peak_bytes=self.peak_bytes,
            weight_bytes=sum(x.spec.nbytes for x in weights),
            disk_bytes=self.spill_bytes,
            tiles=sum(job.tiles for blocks in stages for stage in blocks for job in stage),
            nested=tuple((port, self._buffers.place(x)) for port, x in nested),
        )
        return plan, self._buffers.constants

    def _on_disk(self, stored: Iterable[Value]) -> list[Value]:
        spilled, homes = set(self._buffers.spilled), self._aliases.homes
        return [x for x in stored if homes[x].owner in spilled]

    def _cut_chain(self, chain: ChosenChain) -> TiledJob:
        values, (strips, _, tile_seconds) = chain
        inside = set(values)
        inputs = dict.fromkeys(x for value in values for x in value.inputs if x not in inside)
        numbers = {value: number for number, value in enumerate([*inputs, *values])}
        links = (Link(self.problem.info(x), tuple(numbers[s] for s in x.inputs)) for x in values)
        tiling = lay_out(Chain(len(inputs), tuple(links)), strips)
        job = TiledJob(list(numbers), values, strips, tiling, tile_seconds)
        if any(x.spec.nbytes > self.budget.tensor for x in job.stored):
            # The search has priced the disk at its worst, in order to avoid it.
            return job._replace(tile_seconds=job.seconds(self.budget) / prod(strips.grid))
        return job

    def _cut_stage(self, values: list[Value], chained: dict[Value, TiledJob]) -> list[TiledJob]:
        """Cuts each lone node for its share of the workers. The longest tiles go first."""
        problem, jobs = self.problem, [chained[value] for value in values if value in chained]
        seconds = {x: uncut(problem.info(x)).seconds for x in values if x not in chained}
        total, workers = sum(seconds.values()), problem.parallelism(problem.workers)
        for value, own in seconds.items():
            info, share = problem.info(value), ceil(SHARE_SLACK * workers * own / total)
            limits = problem.target.max_tile_elements, self.budget.worker
            grid, _, tile_seconds, _ = choose_cut(info, min(workers, share), *limits)
            if prod(grid) > MAX_TILES:
                raise MemoryLimitError(
                    f"{_label(value)} gives {show_shape(value.shape)} elements, "
                    f"which would take {prod(grid)} tiles; a node may have {MAX_TILES}"
                )
            tensors, blocks = [*value.inputs, value], None
            if problem.is_flexible:
                if (key := (problem.flexible_info(value), grid)) not in self._tilings:
                    self._tilings[key] = lay_out_flexibly(*key)
                tiling = self._tilings[key]
            else:
                tiling = lay_out_node(info, grid)
                if info.op.sequential:
                    blocks = TimeBlocks(info, grid, tile_seconds, limits[0])
            jobs.append(TiledJob(tensors, [value], Strips(grid), tiling, tile_seconds, blocks))
        return sorted(jobs, key=lambda job: -job.tile_seconds)

    def _placed(self, job: TiledJob) -> list[Job]:
        """The job or its blocks, with a place for each tensor: in scratch, or a stored one."""
        scratch, calls = job.tiling.buffers, []
        places = [
            Place(SCRATCH, scratch[n], value.spec) if n in scratch else self._buffers.place(value)
            for n, value in enumerate(job.tensors)
        ]
        for call in job.tiling.calls:
            label, where = _label(job.links[call.link]), tuple([places[n] for n in call.tensors])
            op, launch = call.info.op, call.info.launch
            calls.append(uncropped(Call(label, op, launch, where, call.boxes, call.shifts_rows)))
        grid, axis, _ = job.strips
        whole = Job(tuple(calls), grid, job.tile_seconds, axis, job.tiling.steps)
        return job.blocks.jobs(whole) if job.blocks else [whole]


def _label(value: Value) -> Label:
    """How a plan or a profile names the work of computing `value`."""
    if not value.nodes:
        return Label((), "copy", "", (value.shape,), value.shape)
    first, last = value.nodes[0], value.nodes[-1]
    inputs = tuple([x.shape for x in first.inputs if x.constant is None])
    output, names = next(iter(last.outputs), value), tuple([node.name for node in value.nodes])
    label = Label(names, first.op, first.detail, inputs, output.shape, output.name)
    if not (sizes := value.graph.sizes) or not sizes.values:
        return label
    # Nodes keep the sizes of the trace, which may have been for another shape. A node that ends a
    # segment, such as NonZero, even has one of the next segment in its output.
    if not all(sizes.knows(n) for n in output.shape if isinstance(n, Size)):
        label = label._replace(output=value.shape)
    if (main := first.main) is not None and main.op and holds_sizes(main.op):
        label = label._replace(detail=map_sizes(sizes.adopt, main.op).describe(*main.input_specs))
    return map_sizes(sizes.adopt, label)
