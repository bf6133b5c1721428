"""Finds the fastest plan that fits in the memory limit."""

from math import inf

from tilert.errors import MemoryLimitError
from tilert.graph.constant import Constant
from tilert.graph.core import Graph
from tilert.scheduler.cost import Room
from tilert.scheduler.draft import SPILL_RESERVE, Draft
from tilert.scheduler.partition import choose_chains
from tilert.scheduler.plan import Plan, show_bytes
from tilert.scheduler.task import Target, Task

MIN_WORKER_BYTES = 1 << 20
"""With less room for temporaries, NumPy's tiles would be too small to be worth calling."""
RETRIES = 3


def schedule(graph: Graph, target: Target) -> tuple[Plan, dict[bytes, Constant]]:
    """The plan, and the constants that it refers to by key."""
    return _best(Task(graph, target)).finish()


def _best(task: Task) -> Draft:
    """Starts with half of the limit for the workers, and a quarter for any one tensor."""
    limit = task.target.memory_limit
    share = limit / 2 / max(task.workers, 1)
    room = Room(*task.target.caches, limit / 4, max(share, MIN_WORKER_BYTES))
    draft = Draft(task, choose_chains(task, room), room)
    is_roomy = limit > draft.peak_bytes + SPILL_RESERVE + 2 * draft.private_bytes
    if is_roomy and not draft.spill_bytes:
        return draft
    drafts = [draft, _least(task)]
    for _ in range(RETRIES):
        if not draft.fits:
            room = room._replace(worker=max(room.worker / 2, MIN_WORKER_BYTES))
        elif draft.smallest_spilled <= room.tensor:  # each would fit, but not all together
            room = room._replace(tensor=draft.smallest_spilled / 2)
        else:
            break
        drafts.append(draft := Draft(task, choose_chains(task, room), room))
    return min((draft for draft in drafts if draft.fits), key=lambda draft: draft.seconds)


def _least(task: Task) -> Draft:
    """No chains, small tiles, and on disk whatever does not fit. It sets the smallest limit."""
    draft = Draft(task, [], Room(*task.target.caches, inf, MIN_WORKER_BYTES))
    if not draft.fits:
        limit, needed = int(task.target.memory_limit), draft.smallest_limit
        raise MemoryLimitError(
            f"a memory_limit of {show_bytes(limit)} is too small: the smallest that works is "
            f"{needed} bytes ({show_bytes(needed)})"
            + f" for {task.workers} workers"
            * (task.workers > 1),
            needed,
        )
    return draft
