"""Finds the fastest plan that fits in the memory limit."""

from math import inf

from tilert.errors import MemoryLimitError
from tilert.graph.constant import Constant
from tilert.graph.core import Graph
from tilert.scheduler.candidate import SPILL_RESERVE, CandidatePlan
from tilert.scheduler.chain_search import choose_chains
from tilert.scheduler.cost import Budget
from tilert.scheduler.plan import Plan, show_bytes
from tilert.scheduler.problem import SchedulingProblem, Target

MIN_WORKER_BYTES = 1 << 20
"""With less room for temporaries, NumPy's tiles would be too small to be worth calling."""
RETRIES = 3


def schedule(graph: Graph, target: Target) -> tuple[Plan, dict[bytes, Constant]]:
    """The plan, and the constants that it refers to by key."""
    return _best(SchedulingProblem(graph, target)).finish()


def _best(problem: SchedulingProblem) -> CandidatePlan:
    """Starts with half of the limit for the workers, and a quarter for any one tensor."""
    limit = problem.target.memory_limit
    share = limit / 2 / max(problem.workers, 1)
    budget = Budget(*problem.target.caches, limit / 4, max(share, MIN_WORKER_BYTES))
    candidate = CandidatePlan(problem, choose_chains(problem, budget), budget)
    is_roomy = limit > candidate.peak_bytes + SPILL_RESERVE + 2 * candidate.private_bytes
    if is_roomy and not candidate.spill_bytes:
        return candidate
    candidates = [candidate, _least(problem)]
    for _ in range(RETRIES):
        if not candidate.fits:
            budget = budget._replace(worker=max(budget.worker / 2, MIN_WORKER_BYTES))
        elif candidate.smallest_spilled <= budget.tensor:  # each would fit, but not all together
            budget = budget._replace(tensor=candidate.smallest_spilled / 2)
        else:
            break
        candidates.append(
            candidate := CandidatePlan(problem, choose_chains(problem, budget), budget)
        )
    return min(
        (candidate for candidate in candidates if candidate.fits),
        key=lambda candidate: candidate.seconds,
    )


def _least(problem: SchedulingProblem) -> CandidatePlan:
    """No chains, small tiles, and on disk whatever does not fit. It sets the smallest limit."""
    candidate = CandidatePlan(problem, [], Budget(*problem.target.caches, inf, MIN_WORKER_BYTES))
    if not candidate.fits:
        limit, needed = int(problem.target.memory_limit), candidate.smallest_limit
        raise MemoryLimitError(
            f"a memory_limit of {show_bytes(limit)} is too small: the smallest that works is "
            f"{needed} bytes ({show_bytes(needed)})"
            + f" for {problem.workers} workers"
            * (problem.workers > 1),
            needed,
        )
    return candidate
