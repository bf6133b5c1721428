"""Operators that call subgraphs.

Only what runs is traced, so reading the computed condition of a branch or a loop ends a segment.
"""

from tilert.formats import limits
from tilert.formats.tflite.registry import OpContext, Sees, imports
from tilert.graph.core import Value
from tilert.lowering.functions import read_condition
from tilert.ops.base import require


@imports("IF", sees=Sees.STORED)
def branch(
    context: OpContext,
    condition: Value,
    *inputs: Value,
    then_subgraph: int = 0,
    else_subgraph: int = 0,
) -> list[Value]:
    return context.call(then_subgraph if read_condition(condition) else else_subgraph, inputs)


@imports("WHILE", sees=Sees.STORED)
def loop(
    context: OpContext, *inputs: Value, condition_subgraph: int = 0, body_subgraph: int = 0
) -> list[Value]:
    state, steps = dict(enumerate(inputs)), 0
    with context.graph.holding(state):
        while read_condition(*context.call(condition_subgraph, list(state.values()))):
            limits.check(steps := steps + 1, limits.ITERATIONS, "steps in a loop")
            results = context.call(body_subgraph, list(state.values()))
            require(len(results) == len(state), "its body must have an output for each input")
            state.update(enumerate(results))
    return list(state.values())


@imports("STABLEHLO_COMPOSITE", sees=Sees.STORED)
def composite(context: OpContext, *inputs: Value, decomposition_subgraph: int = 0) -> list[Value]:
    """A named group of operators, which a delegate may replace. Its subgraph defines it."""
    require(decomposition_subgraph, "it names no subgraph")
    return context.call(decomposition_subgraph, inputs)
