"""Computes a tensor again for each job that reads it, where that is cheaper than going to disk.

A first convolution that widens 3 channels to 64 is often read both by the next layer and by a skip
connection at the very end. With a copy of its job for each, it passes through two chains and is
never stored. A copy runs the same kernels, so the bits stay as they are.

A tensor that only one job reads is stored if its readers lie far apart in that job. Each of those
nodes then gets a copy.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from copy import copy
from enum import Enum

from tilert.graph.core import Graph, Value
from tilert.ops.movers import Mover
from tilert.scheduler import cost
from tilert.scheduler.aliases import is_likely_view
from tilert.scheduler.problem import SchedulingProblem

CHEAP_SHARE = 0.25
"""The extra work may take this share of the disk's time, which the page cache often spares."""
INPUT_SLACK = 1.25
"""The stored inputs of a copied job, which then live longer, may be this many times its output."""
MAX_COPIED_NODES = 64
"""The most nodes in all the copies of one job. Each takes time to plan."""

Jobs = Mapping[Value, Sequence[Value]]
"""The nodes that compute each stored value or view, in order. Inputs come before their readers."""


class _Copies(Enum):
    """Who gets a copy of a job."""

    EACH_JOB = 0
    EACH_NODE = 1


def rematerialised(problem: SchedulingProblem, jobs: Jobs, spilled: set[Value]) -> Graph | None:
    """The graph with copies of the cheap jobs that write `spilled`. None if there are none."""
    jobs = _split_at_narrow_tensors(jobs, spilled)
    if not (copied := _worth_copying(problem, jobs, spilled)):
        return None
    new: dict[Value, Value] = {}

    def build(root: Value) -> Value:
        own: dict[Value, Value] = {}
        for value in jobs[root]:
            for x in (x for x in dict.fromkeys(value.inputs) if x in copied):
                if x not in jobs[root] and (x not in own or copied[x] is _Copies.EACH_NODE):
                    own[x] = build(x)
            inputs = tuple([own[x] if x in own else new.get(x, x) for x in value.inputs])
            own[value] = Value(value.graph, value.spec, value.op, inputs)
            own[value].nodes, own[value].name = value.nodes, value.name
        return own[root]

    for root in jobs:
        if root not in copied:
            new[root] = build(root)
    graph = copy(problem.graph)
    graph.outputs = {name: new.get(x, x) for name, x in graph.outputs.items()}
    return graph


def _split_at_narrow_tensors(jobs: Jobs, spilled: set[Value]) -> Jobs:
    """Where a job widens a tensor, the narrow one is better stored, and only the rest copied."""
    split: dict[Value, Sequence[Value]] = {}
    for root, nodes in jobs.items():
        wide, earlier = {root}, set[Value]()
        for value in reversed(nodes) if root in spilled else ():
            is_narrow = value is not root and 2 * value.spec.nbytes <= root.spec.nbytes
            if value in wide and is_narrow and not isinstance(value.op, Mover):
                wide.remove(value)
                earlier.add(value)
            for part in (part for part in (wide, earlier) if value in part):
                part.update(value.inputs)
        split |= {value: [value] for value in nodes if value in earlier}
        split[root] = [value for value in nodes if value in wide or root not in spilled]
    return split


def _worth_copying(
    problem: SchedulingProblem, jobs: Jobs, spilled: set[Value]
) -> dict[Value, _Copies]:
    """Goes backward, since each copy of a job would need its own copies of the jobs before it."""
    copied: dict[Value, _Copies] = {}
    reading_jobs, reading_nodes = Counter[Value](), Counter[Value]()
    reads: dict[Value, float] = defaultdict(float)
    """How often the jobs read a cell of each tensor. All three count the copies too."""
    for root, nodes in reversed(list(jobs.items())):
        copies, count, passes = _Copies.EACH_JOB, reading_jobs[root], reads[root]
        if count == 1:
            copies, count, passes = _Copies.EACH_NODE, reading_nodes[root], reading_nodes[root]
        is_shared = count > 1 and count * len(nodes) <= MAX_COPIED_NODES
        if root in spilled and is_shared and _is_cheap(problem, nodes, passes):
            copied[root] = copies
        else:
            count = passes = 1
        for x in _inputs(nodes):
            reading_jobs[x] += count
            reading_nodes[x] += count * sum(x in value.inputs for value in nodes)
            share = root.spec.size / max(x.spec.size, 1) if is_likely_view(root) else 1
            reads[x] += passes * share
    return copied


def _is_cheap(problem: SchedulingProblem, nodes: Sequence[Value], reads: float) -> bool:
    infos, nbytes = [problem.info(x) for x in nodes], nodes[-1].spec.nbytes
    stored = sum(x.spec.nbytes for x in _inputs(nodes) if x.is_computed)
    if stored > INPUT_SLACK * nbytes or any(x.op.untrusted or x.op.sequential for x in infos):
        return False
    seconds = sum(info.out.size * info.element_seconds for info in infos)
    saved = (nbytes + reads * max(nbytes - stored, 0)) * cost.DISK
    return (reads - 1) * seconds <= CHEAP_SHARE * saved


def _inputs(nodes: Sequence[Value]) -> list[Value]:
    inside = set(nodes)
    return list(dict.fromkeys(x for value in nodes for x in value.inputs if x not in inside))
