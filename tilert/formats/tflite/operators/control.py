"""Operators that call subgraphs.

Only the branch that is taken is traced, so reading a computed condition ends a segment. Loops go to
`formats/loops.py`.
"""

from collections.abc import Sequence

from tilert.dtypes import INT64
from tilert.formats.loops import add_loop
from tilert.formats.tflite.registry import OpContext, Sees, imports
from tilert.graph.core import Graph, Value
from tilert.graph.loops import ENDLESS, Loop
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
    """A body captures nothing, so weights reach it as a part of the state that it passes on."""
    subgraphs, count = context.subgraphs, len(inputs)
    unchanged = subgraphs.passed_on(body_subgraph)
    carried = [n for n in range(count) if n not in unchanged]
    order = carried + [n for n in range(count) if n in unchanged]

    def in_file_order(values: Sequence[Value]) -> list[Value]:
        by_position = dict(zip(order, values, strict=True))
        return [by_position[n] for n in range(count)]

    def condition(graph: Graph, state: Sequence[Value]) -> Value:
        results = subgraphs.call(graph, condition_subgraph, state)
        require(len(results) == 1, "its condition must be a single bool")
        return results[0]

    def step(graph: Graph, values: Sequence[Value]) -> list[Value]:
        state = subgraphs.call(graph, body_subgraph, in_file_order(values[1:]))
        require(len(state) == count, "its body must have an output for each input")
        return [condition(graph, state), *(state[n] for n in carried)]

    bounds = context.graph.constant(ENDLESS, INT64), condition(context.graph, inputs)
    operands = [inputs[n] for n in order]
    last = add_loop(context.graph, Loop(step, len(carried)), [*bounds, *operands])
    return in_file_order([*last, *operands[len(carried) :]])


@imports("STABLEHLO_COMPOSITE", sees=Sees.STORED)
def composite(context: OpContext, *inputs: Value, decomposition_subgraph: int = 0) -> list[Value]:
    """A named group of operators, which a delegate may replace. Its subgraph defines it."""
    require(decomposition_subgraph, "it names no subgraph")
    return context.call(decomposition_subgraph, inputs)
