"""Decides which waiting runs may begin, and with how many workers. It starts nothing itself.

This is a multilevel feedback queue. A run's *level* is the order of magnitude of its duration, and
goes up if it lasts much longer than was estimated. Within a level, runs begin in the order they
came, as long as they have a core for each worker. Runs of different levels do not wait for each
other: they have separate workers, and the system shares the cores between those.

For example, on four cores, where A is long and the others are short:

    event       running            waiting
    A comes     A:4
    B comes     A:4 B:1                      the cores are busy, so B takes the least it needs
    A ends      B:1
    C comes     B:1 C:2                      half of the cores, since there are two runs
    D, E come   B:1 C:2 D:1        E         the level's four cores are taken
    C ends      B:1 D:1 E:1
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from math import ceil
from typing import NamedTuple

LEVEL_SECONDS = 0.1, 2.0, 40.0
"""The longest duration of a run in each level but the last."""
GRACE = 2
"""A run stays in its level until it has lasted this many times the level's longest duration."""
LARGE_BYTES = 64 << 20
"""Runs that take this much memory begin beside each other only if the machine has room for all."""


class Demand(NamedTuple):
    """What a run asks for."""

    least: int
    most: int
    """The workers that it takes under load, and when it is alone."""
    seconds: float
    """Its estimated duration with `least` workers."""
    nbytes: int = 0
    program: object = None
    """Runs that have the same object here are expected to take equally long."""

    @classmethod
    def of(cls, work: float, most: int, nbytes: int, program: object, is_rigid: bool) -> "Demand":
        """For `work` seconds on one core. Unless it `is_rigid`, a short run can do with fewer
        workers, which then lose less time in waiting for each other."""
        least = most if is_rigid else min(max(ceil(work / LEVEL_SECONDS[0]), 1), most)
        return cls(least, most, work / least, nbytes, program)


class Ticket:
    """A run's place in the queue."""

    def __init__(self, demand: Demand) -> None:
        self.demand = demand
        self.level = bisect_left(LEVEL_SECONDS, demand.seconds)
        self.count = 0
        """How many workers it has been granted. That is 0 while it waits."""

    def has_lasted(self, seconds: float) -> None:
        self.level = max(self.level, bisect_left(LEVEL_SECONDS, seconds / GRACE))


def admitted(
    tickets: Sequence[Ticket], cores: int, returning: int, free_bytes: Callable[[], int]
) -> Iterator[tuple[int, int]]:
    """The position of each run that may begin now, and its number of workers.

    `tickets` are the running and the waiting runs, in the order they came. The caller sets the
    `count` of each before it takes the next. `returning` runs have just ended: their threads are
    likely to come back, and so keep their share of the cores.
    """
    running = [x for x in tickets if x.count]
    blocked: set[int] = set()
    for position, ticket in enumerate(tickets):
        if ticket.count:
            continue
        least, most, _, nbytes, program = ticket.demand
        # One overdue run may be stuck by accident. Two show that the estimate is wrong.
        if len(alike := sorted([x.level for x in running if x.demand.program is program])) > 1:
            ticket.level = max(ticket.level, alike[-2])
        if ticket.level in blocked:
            continue
        capacity = max(cores, most)
        unused = capacity - sum([x.count for x in running if x.level == ticket.level])
        if unused < least or not _has_room(nbytes, running, free_bytes):
            blocked.add(ticket.level)
            continue
        idle = capacity - sum([x.count for x in running])
        yield position, max(least, min(most, idle, capacity // (len(tickets) + returning)))
        running.append(ticket)


def _has_room(nbytes: int, running: Sequence[Ticket], free_bytes: Callable[[], int]) -> bool:
    """The running ones count in full, since they may not have touched their memory yet."""
    if nbytes < LARGE_BYTES:
        return True
    taken = sum([x.demand.nbytes for x in running if x.demand.nbytes >= LARGE_BYTES])
    return not taken or taken + nbytes <= free_bytes()
