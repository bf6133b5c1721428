"""Branches and loops. Only the branch that is taken is traced, and loops are unrolled."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np

from tilert.dtypes import BOOL, INT64
from tilert.errors import UnsupportedError
from tilert.formats import limits
from tilert.formats.onnx.registry import Context, imports
from tilert.formats.onnx.tracer import GraphAttribute
from tilert.graph.core import Value
from tilert.lowering import compose
from tilert.lowering.compose import stack
from tilert.lowering.functions import read_condition
from tilert.ops.base import require


def unstack(x: Value, axis: int) -> list[Value]:
    extent = x.shape[compose.axis_of(axis, x.rank)]
    limits.check(extent, limits.ITERATIONS, "steps in a loop or tensors in a sequence")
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
    graph, carried, state = context.graph, len(initial), list(initial)
    _require_outputs(body, 1 + context.output_count)
    require(carried <= context.output_count, "it needs an output for each value that it carries")
    most = None
    if trips is not None:
        require((trips.spec.size, trips.dtype) == (1, INT64), "its trip count must be one int64")
        (most,) = context.integers(trips)
    if condition is None:
        condition = graph.constant(True)

    gathered: list[list[Value]] = [[] for _ in range(context.output_count - carried)]
    with graph.holding({"state": state, **dict(enumerate(gathered))}):
        for step in count() if most is None else range(most):
            if not read_condition(condition):
                break
            condition = graph.constant(np.ones(condition.shape, BOOL))
            limits.check(step + 1, limits.ITERATIONS, "steps in a loop")
            condition, *results = body(graph.constant(step, INT64), condition, *state)
            state[:] = results[:carried]
            for items, item in zip(gathered, results[carried:], strict=True):
                items.append(item)
    named = zip(gathered, body.body.outputs[1 + carried :], strict=True)
    return state + [stack(items, 0) if items else _no_steps(body, name) for items, name in named]


def _no_steps(body: GraphAttribute, name: str) -> Value:
    """What a loop gathers if it never runs. Sizes that the file leaves free are 0."""
    port = body.body.declared.get(name)
    if port is None:
        raise UnsupportedError(f'the loop never runs, and the type of "{name}" is not declared')
    shape = (0, *(size or 0 for size in port.shape or ()))
    return body.tracer.graph.constant(np.empty(shape, port.dtype))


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


def _walks(tensors: int, axes: Sequence[int], directions: Sequence[int]) -> list[tuple[int, int]]:
    """For each tensor, the axis that is scanned and the step along it."""
    axes, directions = axes or [0] * tensors, directions or [0] * tensors
    require(len(axes) == len(directions) == tensors, f"it needs {tensors} axes and directions")
    require({*directions} <= {0, 1}, "a direction must be 0 or 1")
    return [(axis, -1 if back else 1) for axis, back in zip(axes, directions, strict=True)]


def _scan(
    body: GraphAttribute,
    state: list[Value],
    scanned: Sequence[Value],
    reads: list[tuple[int, int]],
    writes: list[tuple[int, int]],
) -> list[Value]:
    graph, carried = body.tracer.graph, len(state)
    walks = list(zip(scanned, reads, strict=True))
    slices = [unstack(x, axis)[::step] for x, (axis, step) in walks]
    require(len({*map(len, slices)}) == 1, "the scanned inputs differ in length")
    if not slices[0]:  # The body is traced once for its shapes, and nothing of it is kept.
        shapes = [(compose.move_axis(x, axis, 0).shape[1:], x.dtype) for x, (axis, _) in walks]
        blanks = [compose.full(graph, shape, 0, dtype) for shape, dtype in shapes]
        examples = zip(body(*state, *blanks)[carried:], writes, strict=True)
        return state + [compose.sliced(stack([x], a), {a: slice(0)}) for x, (a, _) in examples]
    gathered: list[list[Value]] = [[] for _ in writes]
    with graph.holding(dict(enumerate(gathered))):
        for items in zip(*slices, strict=True):
            results = body(*state, *items)
            state = results[:carried]
            for earlier, item in zip(gathered, results[carried:], strict=True):
                earlier.append(item)
    ways = zip(gathered, writes, strict=True)
    return state + [stack(items[::step], axis) for items, (axis, step) in ways]
