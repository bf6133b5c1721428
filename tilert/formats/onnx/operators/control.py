"""Branches and loops. Only the branch that is taken is traced. Loops go to `formats/loops.py`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tilert.dtypes import BOOL, INT64, zero_of
from tilert.errors import UnsupportedError
from tilert.formats import limits
from tilert.formats.loops import add_loop
from tilert.formats.onnx.registry import Context, imports
from tilert.formats.onnx.tracer import DetachedBody, GraphAttribute
from tilert.graph.core import Graph, Value
from tilert.graph.loops import ENDLESS, Gathered, Loop, Walk
from tilert.lowering import compose
from tilert.lowering.compose import stack
from tilert.lowering.functions import read_condition
from tilert.ops.base import TensorSpec, require
from tilert.region import Shape


def unstack(x: Value, axis: int) -> list[Value]:
    extent = x.shape[compose.axis_of(axis, x.rank)]
    limits.check(extent, limits.ITERATIONS, "tensors in a sequence")
    return compose.unstack(x, axis)


def _require_outputs(body: GraphAttribute, expected: int) -> None:
    found = len(body.body.outputs)
    require(found == expected, f"its subgraph has {found} outputs, but must have {expected}")


@imports("If")
def branch(
    context: Context, condition: Value, *, then_branch: GraphAttribute, else_branch: GraphAttribute
) -> list[Any]:
    for body in (then_branch, else_branch):
        _require_outputs(body, context.output_count)
    return then_branch() if read_condition(condition) else else_branch()


@imports("Loop")
def loop(
    context: Context,
    trips: Value | None = None,
    condition: Value | None = None,
    *initial: Any,
    body: GraphAttribute,
) -> list[Any]:
    """The body's condition ends the loop even if the node has none, as in ONNX Runtime."""
    graph, carried = context.graph, len(initial)
    _require_outputs(body, 1 + context.output_count)
    require(carried <= context.output_count, "it needs an output for each value that it carries")
    trips = graph.constant(ENDLESS, INT64) if trips is None else trips
    require((trips.spec.size, trips.dtype) == (1, INT64), "its trip count must be one int64")
    condition = graph.constant(True) if condition is None else condition
    require(isinstance(condition, Value), "its condition must be a single bool")
    names = body.body.outputs[1 + carried :]
    gathered = tuple(Gathered(name, declared=_no_steps(body, name)) for name in names)
    described = Loop(partial(_loop_step, body.subgraph, condition.shape), carried, (), gathered)
    return add_loop(graph, described, [trips, condition, *initial, *body.captured])


def _loop_step(
    subgraph: DetachedBody, condition_shape: Shape, graph: Graph, inputs: Sequence[Any]
) -> list[Any]:
    """The body of a Loop also takes the condition, which is true whenever the body runs."""
    condition = graph.constant(np.ones(condition_shape, BOOL))
    return subgraph(graph, [inputs[0], condition, *inputs[1:]])


def _no_steps(body: GraphAttribute, name: str) -> TensorSpec | None:
    """What a loop gathers if it never runs. Sizes that the file leaves free are 0."""
    if (port := body.body.declared.get(name)) is None:
        return None
    return TensorSpec((0, *(size or 0 for size in port.shape or ())), port.dtype)


@imports("Scan")
def scan(
    context: Context,
    *inputs: Any,
    body: GraphAttribute,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    directions: Sequence[int] = (),
) -> list[Value]:
    _require_outputs(body, context.output_count)
    if context.opset < 9:
        lengths, inputs = inputs[0], inputs[1:]
        if lengths is not None:
            raise UnsupportedError("tilert does not support sequence_lens")
    carried = len(inputs) - num_scan_inputs
    fits = num_scan_inputs > 0 and 0 <= carried <= context.output_count
    require(fits, f"num_scan_inputs cannot be {num_scan_inputs}")
    reads = _walks(num_scan_inputs, scan_input_axes, scan_input_directions or directions)
    writes = _walks(context.output_count - carried, scan_output_axes, scan_output_directions)
    if context.opset >= 9:
        return _scan(body, list(inputs[:carried]), inputs[carried:], reads, writes)
    rows = zip(*(unstack(x, 0) for x in inputs), strict=True)
    batch = [_scan(body, list(row[:carried]), row[carried:], reads, writes) for row in rows]
    return [stack(results, 0) for results in zip(*batch, strict=True)]


def _walks(tensors: int, axes: Sequence[int], directions: Sequence[int]) -> list[Walk]:
    """For each tensor, the axis that is scanned and the direction along it."""
    axes, directions = axes or [0] * tensors, directions or [0] * tensors
    require(len(axes) == len(directions) == tensors, f"it needs {tensors} axes and directions")
    require({*directions} <= {0, 1}, "a direction must be 0 or 1")
    return [Walk(axis, -1 if back else 1) for axis, back in zip(axes, directions, strict=True)]


def _scan(
    body: GraphAttribute,
    state: list[Value],
    scanned: Sequence[Value],
    reads: list[Walk],
    writes: list[Walk],
) -> list[Value]:
    graph, carried = body.graph, len(state)
    walks = list(zip(scanned, reads, strict=True))
    length, *others = {x.shape[compose.axis_of(axis, x.rank)] for x, (axis, _) in walks}
    require(not others, "the scanned inputs differ in length")
    if not length:  # The body is traced once for its shapes, and nothing of it is kept.
        shapes = [(compose.move_axis(x, axis, 0).shape[1:], x.dtype) for x, (axis, _) in walks]
        blanks = [compose.full(graph, shape, zero_of(dtype), dtype) for shape, dtype in shapes]
        examples = zip(body(*state, *blanks)[carried:], writes, strict=True)
        return state + [compose.sliced(stack([x], a), {a: slice(0)}) for x, (a, _) in examples]
    gathered = tuple(map(Gathered, body.body.outputs[carried:], writes))
    described = Loop(partial(_scan_step, body.subgraph), carried, tuple(reads), gathered)
    bounds = graph.constant(length, INT64), graph.constant(True)
    return add_loop(graph, described, [*bounds, *state, *scanned, *body.captured])


def _scan_step(subgraph: DetachedBody, graph: Graph, inputs: Sequence[Any]) -> list[Any]:
    """The body of a Scan has neither a step's number nor a condition."""
    return [graph.constant(True), *subgraph(graph, inputs[1:])]
