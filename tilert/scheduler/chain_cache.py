"""Keeps the chains that the search has chosen on disk, for the next process with the same problem.

The search takes most of a first plan's time. Its result is only a choice among plans that all give
the same bits, so an entry holds no code and no weights: just positions in the order of the nodes,
and how each chain is cut.
"""

import json
from collections.abc import Container
from functools import cache
from hashlib import blake2b
from pathlib import Path

from tilert.graph.core import Value
from tilert.jit import disk_cache
from tilert.scheduler.chain import Strips
from tilert.scheduler.chain_estimate import ChainCut
from tilert.scheduler.chain_search import ChosenChain, choose_chains, may_gain
from tilert.scheduler.cost import Budget
from tilert.scheduler.problem import SchedulingProblem

MIN_NODES = 40
"""The search of a smaller graph takes less than a tenth of a second."""


def cached_chains(
    problem: SchedulingProblem, budget: Budget, stored: Container[Value]
) -> list[ChosenChain]:
    """As `choose_chains`, but from the disk if the same problem has been solved before."""
    if len(problem.computed) < MIN_NODES or problem.has_custom_op or not may_gain(problem, budget):
        return choose_chains(problem, budget, stored)
    order, name = problem.depth_first, _name(problem, budget, stored)
    if (entry := disk_cache.read(name)) is not None:
        return [
            ChosenChain([order[n] for n in numbers], ChainCut(Strips(tuple(grid), *steps), *times))
            for numbers, (grid, *steps), times in json.loads(entry)
        ]
    chains, positions = choose_chains(problem, budget, stored), {x: n for n, x in enumerate(order)}
    listed = [([positions[x] for x in values], cut.strips, cut[1:]) for values, cut in chains]
    disk_cache.write(name, json.dumps(listed, default=int).encode())
    return chains


def _name(problem: SchedulingProblem, budget: Budget, stored: Container[Value]) -> str:
    """An entry's name: a digest of the nodes, their wiring, the limits and the search's source."""
    numbers: dict[Value, int] = {}

    def tensor(x: Value) -> object:
        return numbers.setdefault(x, len(numbers)), x.shape, x.dtype.itemsize, x.is_computed

    nodes = []
    for x in problem.depth_first:
        info = problem.info(x)
        costs = info.grains, info.alignments, info.element_seconds, info.launch is None
        nodes.append((x.op, costs, x in stored, *map(tensor, (x, *x.inputs))))
    limits = problem.parallelism(problem.workers), problem.target.max_tile_elements, budget
    key = repr((nodes, [tensor(x) for x in problem.outputs], limits, _source_digest()))
    return f"chains_{blake2b(key.encode(), digest_size=16).hexdigest()}"


@cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return blake2b(b"".join(map(Path.read_bytes, sources))).hexdigest()
