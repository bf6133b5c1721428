"""Plans a run in the memory that writing a sharded Zarr destination leaves."""

from dataclasses import replace

from tilert.errors import MemoryLimitError
from tilert.graph.constant import Constant
from tilert.graph.core import Graph
from tilert.scheduler.plan import Plan, show_bytes
from tilert.scheduler.problem import Target
from tilert.scheduler.schedule import schedule


def schedule_beside_shards(
    graph: Graph, target: Target, reserved_bytes: int
) -> tuple[Plan, dict[bytes, Constant]]:
    """Like `schedule`, with `reserved_bytes` of the limit kept free and counted in the peak."""
    if not reserved_bytes:
        return schedule(graph, target)
    rest = target.memory_limit - reserved_bytes
    try:
        plan, constants = schedule(graph, target._replace(memory_limit=max(rest, 1)))
    except MemoryLimitError as error:
        needed = (error.smallest_limit or 1) + reserved_bytes
    else:
        if rest > 0:
            return replace(plan, peak_bytes=plan.peak_bytes + reserved_bytes), constants
        needed = 1 + reserved_bytes
    raise MemoryLimitError(
        f"a memory_limit of {show_bytes(int(target.memory_limit))} is too small: the smallest "
        f"that works is {needed} bytes ({show_bytes(needed)}). Writing a shard of the destination "
        f"takes {show_bytes(reserved_bytes)} of that; smaller shards take less, and those of up "
        "to 2 MiB take nothing.",
        needed,
    )
