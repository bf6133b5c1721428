"""The scheduler's entry point. It finds the fastest plan that fits in the memory limit."""

from math import inf

from tilert.errors import MemoryLimitError
from tilert.graph.constant import Constant
from tilert.graph.core import Graph, Value
from tilert.scheduler.candidate import SPILL_RESERVE, CandidatePlan
from tilert.scheduler.chain_cache import cached_chains
from tilert.scheduler.cost import DISK, Budget
from tilert.scheduler.demand import cropped
from tilert.scheduler.plan import Plan, show_bytes
from tilert.scheduler.problem import SchedulingProblem, Target

MIN_WORKER_BYTES = 1 << 20
"""The least budget that a worker starts with. With less, NumPy's tiles get slow."""
MIN_CHAIN_BYTES = 1 << 17
"""Near the smallest limit, a budget is halved down to this before all chains are given up."""
WIDEST_SHARE = 0.9
"""If tensors go to disk, one more candidate gives the workers this share of the limit."""
DISK_AVERSION = 10
"""The candidate with WIDEST_SHARE takes the disk to be this many times as slow as it is. It then
recomputes more, which pays if that spares the disk altogether."""
EARLY_TENSOR_BYTES = 512 << 10
"""A plan that should write early avoids storing a larger tensor as if that went to disk."""
RETRIES = 3
"""How many tighter budgets are tried when a candidate is short of memory."""
DISK_WEIGHT = 0.1
"""The exponent with which a spill file's size counts against a candidate. A file that is twice as
large must make the run about 7% quicker."""
REMATERIALISATIONS = 3
"""How often cheap jobs are copied. One round can make the jobs after those cheap too."""


def schedule(graph: Graph, target: Target) -> tuple[Plan, dict[bytes, Constant]]:
    """The plan, and the constants that it refers to by key."""
    problem = SchedulingProblem(graph, target)
    if smaller := cropped(problem):
        problem = SchedulingProblem(smaller, target)
    return _best(problem).finish()


def first_budget(problem: SchedulingProblem) -> Budget:
    """Half of the limit for the workers, and a quarter for any one tensor."""
    limit = problem.target.memory_limit
    share = max(limit / 2 / max(problem.workers, 1), MIN_WORKER_BYTES)
    budget = Budget(*problem.target.caches, limit / 4, share)
    if problem.target.writes_early:
        tensor = min(budget.tensor, EARLY_TENSOR_BYTES)
        return budget._replace(tensor=tensor, disk_price=DISK_AVERSION**2 * DISK)
    return budget


def _best(problem: SchedulingProblem) -> CandidatePlan:
    """Tries the first budget, and then less.

    If tensors still go to disk, it tries the order that saves memory, and computing them again.
    """
    limit = problem.target.memory_limit
    first = _candidate(problem, first_budget(problem))
    is_roomy = limit > first.peak_bytes + SPILL_RESERVE + 2 * first.private_bytes
    if is_roomy and not first.spill_bytes:
        return first
    best = _quickest([_leanest(problem), *_with_smaller_tensors(first)])
    if best.spill_bytes or problem.target.streams:  # Long chains need no room for an arena.
        share = WIDEST_SHARE * limit / max(problem.workers, 1)
        wide = first.budget._replace(
            worker=share, disk_price=max(first.budget.disk_price, DISK_AVERSION * DISK)
        )
        if not (averse := _candidate(problem, wide)).spill_bytes or problem.target.streams:
            best = _quickest([best, averse])
    if not best.spill_bytes:
        return best
    candidates = [best, last := _candidate(problem.varied(problem.graph), first.budget)]
    for _ in range(REMATERIALISATIONS):
        if (graph := last.rematerialised()) is None:
            break
        candidates.append(last := _candidate(problem.varied(graph), last.budget))
    return _quickest([*candidates, *_with_smaller_tensors(last)[1:]])


def _quickest(candidates: list[CandidatePlan]) -> CandidatePlan:
    def score(x: CandidatePlan) -> float:
        return float(
            x.seconds() * (1 + x.spill_bytes / x.problem.target.memory_limit) ** DISK_WEIGHT
        )

    return min((x for x in candidates if x.fits), key=score)


def _candidate(problem: SchedulingProblem, budget: Budget) -> CandidatePlan:
    """Breaks any chain that the estimate misjudged, and gives workers less until the plan fits."""
    stored: set[Value] = set()
    for _ in range(2 * RETRIES):
        candidate = CandidatePlan(problem, cached_chains(problem, budget, stored), budget)
        if misjudged := candidate.misjudged():
            stored.update(misjudged)
        elif candidate.fits or budget.worker <= MIN_CHAIN_BYTES:
            break
        else:
            budget = budget._replace(worker=budget.worker / 2)
    return candidate


def _with_smaller_tensors(last: CandidatePlan) -> list[CandidatePlan]:
    """A candidate, and those that store less where each tensor would fit, but not all together."""
    candidates, limit = [last], last.problem.target.memory_limit
    for _ in range(RETRIES):
        if last.smallest_spilled > last.budget.tensor or last.largest_spilled > limit:
            break
        budget = last.budget._replace(tensor=last.smallest_spilled / 2)
        candidates.append(last := _candidate(last.problem, budget))
    return candidates


def _leanest(problem: SchedulingProblem) -> CandidatePlan:
    """The candidate with the least memory: no chains, small tiles, and the rest on disk."""
    candidate = CandidatePlan(problem, [], Budget(*problem.target.caches, inf, MIN_WORKER_BYTES))
    if not candidate.fits:
        limit, needed = int(problem.target.memory_limit), candidate.smallest_limit
        whose = f" for {problem.workers} workers" if problem.workers > 1 else ""
        raise MemoryLimitError(
            f"a memory_limit of {show_bytes(limit)} is too small: the smallest that works is "
            f"{needed} bytes ({show_bytes(needed)}){whose}",
            needed,
        )
    return candidate
