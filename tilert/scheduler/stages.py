"""Puts jobs that do not depend on each other into one stage, so that they run side by side."""

from collections import defaultdict
from typing import NamedTuple

from tilert.graph.core import Value
from tilert.scheduler.aliases import Aliases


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
    for value in aliases.order:
        if value not in work:
            ready[value] = max((ready[x] for x in aliases.waits_for.get(value, ())), default=0)
            continue
        stage = max([earliest, *(ready[source] for source in aliases.sources(value))])
        if stage < len(stages) and written[stage] + value.spec.nbytes > max_bytes:
            stage = earliest = len(stages)
        if stage == len(stages):
            stages.append([])
            written.append(0)
        stages[stage].append(value)
        written[stage] += value.spec.nbytes
        ready[value] = stage + 1
    return Stages(stages, ready)
