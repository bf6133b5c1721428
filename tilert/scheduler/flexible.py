"""Plans once for a range of shapes, and tells when one shape is worth a plan of its own.

A flexible plan makes its decisions for the shape at hand: the views, the stages, how many tiles
each node has, and which tensors share memory. Its numbers are formulas, and so it is right for any
shape that passes its guards. Further guards end its range where it would be slow, or too large.

It has no chains. Work is counted in whole picoseconds here, since formulas have no fractions.
"""

from collections.abc import Iterable
from math import prod
from typing import NamedTuple

from tilert.graph.constant import Constant
from tilert.graph.core import Graph, Value, ancestors
from tilert.ops.base import WHOLE
from tilert.ops.indexing import Scatter
from tilert.ops.movers import Mover
from tilert.ops.rows import RowOp
from tilert.region import ceil_div
from tilert.scheduler import cost
from tilert.scheduler.aliases import is_likely_view
from tilert.scheduler.candidate import CandidatePlan
from tilert.scheduler.memo import node_info
from tilert.scheduler.node_cuts import MAX_TILE_SECONDS, uncut
from tilert.scheduler.plan import Plan
from tilert.scheduler.problem import SECONDS_WORTH_A_WORKER, SchedulingProblem, Target
from tilert.scheduler.schedule import first_budget
from tilert.scheduler.tiled_job import TiledJob
from tilert.scheduler.time_blocks import NUMPY_ROW_SECONDS
from tilert.sizes import current, is_free, map_sizes, maximum

PER_SECOND = 10**12
"""The units of work, which are picoseconds, in a second."""
LONGEST_TILE_SECONDS = 4 * MAX_TILE_SECONDS
"""A plan's range ends where its tiles take longer than this, or a timeout would come late."""
MAX_ARENA_BYTES = 192 << 20
"""The largest arena of a flexible plan. A much larger one is given back to the system after each
run, and would be slow to touch again."""
IDLE_SHARE = 10
"""A plan is good enough while its workers idle for one part in so many of the time."""


class WorkEstimate(NamedTuple):
    """A graph's picoseconds on one core without chains, and how many of them chains would save."""

    work: int
    saving: int


def estimate_work(graph: Graph, target: Target) -> WorkEstimate:
    """Chains spare a tensor that overflows a core's cache its way out and back."""
    problem, (own_cache, shared_cache) = SchedulingProblem(graph, target), target.caches
    stored = [x for x in problem.computed if current(x.spec.size) and not is_likely_view(x)]
    passing = [x.spec.nbytes for x in stored if x not in problem.outputs]

    def traffic(cache: int, price: float) -> int:
        return round(2 * price * PER_SECOND) * sum(maximum(n - cache, 0) for n in passing)

    saving = traffic(own_cache, cost.SHARED_CACHE) + traffic(shared_cache // 4, cost.MEMORY)
    return WorkEstimate(sum(_work(problem, x) for x in stored), saving)


def folded_seconds(graph: Graph, target: Target) -> float:
    """The time of the NumPy calls that depend on sizes alone, such as those that make a table of
    positions. In a plan of one shape their results are constants."""
    seconds, from_data = 0.0, set[Value]()
    for x in ancestors(graph.outputs.values()):
        if x.constant:
            continue
        if not (x.op and x.op.foldable) or not from_data.isdisjoint(x.inputs):
            from_data.add(x)
        else:
            op, specs = map_sizes(current, (x.op, (x.spec, *x.input_specs)))
            info = node_info(op, specs, target.isa is not None)
            seconds += 0 if info.launch else info.speed.call_seconds
    return seconds


def schedule_flexibly(graph: Graph, target: Target) -> tuple[Plan, dict[bytes, Constant]] | None:
    """A plan whose numbers are Sizes of the graph's tracker, which gains the plan's guards.

    None if the shape at hand needs chains, a file or smaller tiles.
    """
    problem = SchedulingProblem(graph, target)
    candidate = CandidatePlan(problem, [], first_budget(problem))
    ports = sum(x.spec.nbytes for x in (*graph.inputs.values(), *problem.outputs))
    is_small = candidate.peak_bytes + ports <= target.memory_limit
    if not is_small or candidate.peak_bytes - candidate.private_bytes > MAX_ARENA_BYTES:
        return None
    jobs = {job.links[0]: job for job in candidate.jobs}
    work = {value: _work(problem, value) for value in jobs}
    if not all(_has_small_tiles(jobs[x], work[x], target) for x in jobs):
        return None
    _keep_workers_busy(problem, jobs, work)
    return candidate.finish()


def _work(problem: SchedulingProblem, value: Value) -> int:
    """A node's time now, scaled as its cells times the most cells that each of them combines."""
    info = problem.info(value)
    seconds = uncut(info).seconds - info.speed.call_seconds
    if info.op.sequential and not info.launch:
        seconds += NUMPY_ROW_SECONDS * info.out.shape[0]
    amount = value.spec.size
    if not isinstance(info.op, Mover | Scatter | RowOp):  # These pass over their cells only once.
        inputs = zip(problem.flexible_info(value).footprints, value.inputs, strict=True)
        reads = [prod(n for f, n in zip(each, x.shape, strict=True) if not f) for each, x in inputs]
        amount *= max(filter(is_free, reads), key=current, default=1)
    return amount * max(round(seconds * PER_SECOND / max(current(amount), 1)), 1)


def _has_small_tiles(job: TiledJob, work: int, target: Target) -> bool:
    if target.max_tile_elements is not None:
        (call,) = job.tiling.calls
        if prod(call.boxes[0].largest()) > target.max_tile_elements:
            return False
    longest = round(LONGEST_TILE_SECONDS * PER_SECOND) * prod(job.strips.grid)
    return not is_free(work) or work <= longest


def _keep_workers_busy(
    problem: SchedulingProblem, jobs: dict[Value, TiledJob], work: dict[Value, int]
) -> None:
    """Adds the guards beyond which another count of workers or of tiles would be much better."""
    most, workers = map(problem.parallelism, (problem.target.workers, problem.workers))

    def shared(counts: Iterable[int]) -> int:
        """The time of the run times `most`, if each job has so many workers."""
        return sum(work[x] * ceil_div(most, n) for x, n in zip(jobs, counts, strict=True))

    planned = shared(min(workers, prod(job.strips.grid)) for job in jobs.values())
    best = shared(min(most, _most_tiles(problem, x, most)) for x in jobs)
    idle, total, now = planned - best, sum(work.values()), current(sum(work.values()))
    allowed = max(2 * current(idle), round(SECONDS_WORTH_A_WORKER * PER_SECOND) * most)
    overhead = sum(prod(job.strips.grid) - 1 for job in jobs.values()) * cost.NATIVE.call_seconds
    if (fewest := problem.target.min_workers) is not None and problem.workers > fewest:
        overhead += workers * SECONDS_WORTH_A_WORKER / 2
    _guard(IDLE_SHARE * idle <= maximum(IDLE_SHARE * allowed, best))
    _guard(total >= min(now // 2, round(overhead * PER_SECOND)))


def _guard(comparison: bool) -> None:
    """Marks a comparison that is true now, and is made only for the guard that it records."""
    assert comparison


def _most_tiles(problem: SchedulingProblem, value: Value, most: int) -> int:
    """How finely a node could be cut, at any shape."""
    axes = zip(value.shape, problem.info(value).grains, strict=True)
    return prod(most if is_free(n) else ceil_div(current(n), g) for n, g in axes if g != WHOLE)
