"""Plans and compiles the body of each Patchwise in a graph, for one worker to run alone."""

from contextlib import suppress
from dataclasses import replace

from tilert.errors import MemoryLimitError
from tilert.graph.constant import Constant
from tilert.graph.core import Graph, Value
from tilert.graph.subgraphs import extract
from tilert.jit.isa import Isa
from tilert.ops.patchwise import Patchwise
from tilert.passes import optimise
from tilert.passes.rewrite import rewrite
from tilert.runtime.nested import NestedProgram
from tilert.scheduler.plan import Plan
from tilert.scheduler.problem import Target
from tilert.scheduler.schedule import schedule

BODY_SHARE = 1 / 4
"""A body aims for this share of a worker's part of the memory limit. The plan around it needs the
rest."""


def compile_bodies(graph: Graph, target: Target, isa: Isa | None, *, winograd: bool) -> Target:
    """Rewrites `graph` in place. Returns the target, with no more workers than have room."""
    largest = 1

    def rule(value: Value, inputs: list[Value]) -> Value | None:
        nonlocal largest
        if not isinstance(op := value.op, Patchwise):
            return None
        traced: Graph = op.body.graph
        body, sources = extract(traced.outputs, set(traced.inputs.values()))
        given = dict(zip(traced.inputs.values(), inputs, strict=True))
        optimise(body, target.isa, winograd=winograd)
        plan, constants = _in_memory(body, target)
        program = NestedProgram(plan, list(constants), isa)
        largest = max(largest, program.nbytes)
        op = replace(op, body=program, arity=len(sources))
        return graph.add(op, *(given[x] for x in sources), *map(graph.constant, constants.values()))

    rewrite(graph, rule, only_with=Patchwise)
    if target.min_workers is None or largest == 1:
        return target
    affordable = max(BODY_SHARE * target.memory_limit / largest, 1)
    return target._replace(workers=int(min(target.workers, affordable)))


def _in_memory(body: Graph, target: Target) -> tuple[Plan, dict[bytes, Constant]]:
    """A plan that spills nothing. If it takes too much, the plan around it says how much."""
    limit = BODY_SHARE * target.memory_limit / max(target.workers, 1)
    alone = Target(0, target.isa, caches=target.caches)
    while limit < target.memory_limit:
        with suppress(MemoryLimitError):
            plan, constants = schedule(body, alone._replace(memory_limit=limit))
            if not plan.spill_bytes:
                return plan, constants
        limit *= 2
    return schedule(body, alone)
