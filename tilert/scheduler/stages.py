"""Puts jobs that do not depend on each other into one stage, so that they run side by side."""

from collections import defaultdict
from typing import NamedTuple

from tilert.graph.core import Value
from tilert.scheduler.aliases import Aliases
from tilert.sizes import current


class Stages(NamedTuple):
    """The order of a run. A stage starts only when all of the one before it has finished."""

    values: list[list[Value]]
    """For each stage, the stored values that it computes."""
    ready: dict[Value, int]
    """The first stage that may read each value."""


def assign_stages(aliases: Aliases, max_bytes: float) -> Stages:
    """Puts each job as early as its inputs allow, unless that stage would exceed `max_bytes`."""
    ready: dict[Value, int] = defaultdict(int)
    stages: list[list[Value]] = []
    written: list[int] = []
    work, earliest = set(aliases.work), 0
    for group in _groups(aliases):
        if (value := group[0]) not in work:
            ready[value] = max((ready[x] for x in aliases.waits_for.get(value, ())), default=0)
            continue
        stage = max([earliest, *(ready[source] for x in group for source in aliases.sources(x))])
        nbytes = sum([current(x.spec.nbytes) for x in group])
        if stage < len(stages) and written[stage] + nbytes > max_bytes:
            stage = earliest = len(stages)
        if stage == len(stages):
            stages.append([])
            written.append(0)
        stages[stage] += group
        written[stage] += nbytes
        ready |= dict.fromkeys(group, stage + 1)
    return Stages(stages, ready)


def _groups(aliases: Aliases) -> list[list[Value]]:
    """The stored values in order, each alone but for the two directions of a recurrent layer.

    One direction cannot keep two workers busy, so they share a stage however large they are.
    """
    layers = defaultdict(list)
    for value in (x for x in aliases.work if x.op and x.op.sequential):
        layers[value.nodes].append(value)
    partners = {x: layer for layer in layers.values() if len(layer) == 2 for x in layer}
    groups: list[list[Value]] = []
    placed: set[Value] = set()
    for value in aliases.order:
        if value in placed:
            continue
        group = [value]
        if value in partners:
            needed = _needed(aliases, partners[value], placed)
            if needed.isdisjoint(partners[value]) and placed.isdisjoint(partners[value]):
                groups += ([x] for x in aliases.order if x in needed)
                placed |= needed
                group = partners[value]
        groups.append(group)
        placed.update(group)
    return groups


def _needed(aliases: Aliases, values: list[Value], placed: set[Value]) -> set[Value]:
    """The stored values that `values` wait for, other than those that are `placed`."""
    needed, pending = set[Value](), list(values)
    for value in pending:
        is_leaf = value.constant is not None
        sources = () if is_leaf else aliases.waits_for.get(value) or aliases.sources(value)
        pending += (new := set(sources) - placed - needed)
        needed |= new
    return needed
