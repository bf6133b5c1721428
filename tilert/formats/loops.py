"""Adds a loop of any format to a graph: unrolled, or as one Loop that the run repeats.

| a loop | is |
|---|---|
| that needs no computed data, and is short | unrolled, so that it is part of one plan |
| that needs no computed data, and new shapes or weights each step | unrolled, if within `limits` |
| that carries or captures a sequence or an optional | unrolled, and refused beyond `limits` |
| that is traced outside a run, or under `any_size` | unrolled, and refused beyond `limits` |
| of any other kind | repeated by the run |

Which kind a loop is shows in a rehearsal: a trace of it into a graph that is then thrown away.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tilert.dtypes import INT64
from tilert.errors import ModelError, UnsupportedError
from tilert.formats import limits
from tilert.graph.constant import SMALL, Literal
from tilert.graph.core import SHORT_LOOP_NODES, Graph, NeedsData, Value, ancestors
from tilert.graph.draws import in_step
from tilert.graph.loops import Loop, LoopBody, Walk
from tilert.graph.size_tensors import SizeTensor
from tilert.lowering import compose
from tilert.lowering.functions import read_condition
from tilert.ops.matmul import MatMul
from tilert.ops.windowed import Conv
from tilert.region import Array
from tilert.sizes import map_sizes

OPEN_COUNT = 2**31 - 1
"""From here on, a trip count says nothing of a loop's length. Exporters write the largest integer
for a loop that its condition ends."""


class _TooLong(NeedsData):
    """A loop has more steps than its graph may unroll."""


def add_loop(graph: Graph, loop: Loop, operands: Sequence[Any]) -> list[Any]:
    """The last state and the gathered outputs of `loop`."""
    if draws := graph.draws:  # The key is one more value that the body captures.
        loop = replace(loop, body=partial(_step_with_key, loop.body, draws.next_stream()))
        operands = [*operands, draws.key]
    if graph.sizes and graph.has_symbols:  # Whether to unroll is worked out in plain numbers.
        graph.sizes.pin_all()
        for x in (x for x in operands if isinstance(x, Value)):
            _replace_pinned_sizes(x)
    can_repeat = graph.observer is None and all(isinstance(x, Value) for x in operands)
    if graph.repeat is None or not can_repeat:
        return _unroll(graph, loop, operands)
    if not all(x.constant for x in operands[:2]) and not _is_steady(loop, operands):
        # One plan for each trip count costs less than one for each step.
        operands = [*map(graph.constant, graph.read(*operands[:2])), *operands[2:]]
    if _is_better_unrolled(graph, loop, operands):
        return _unroll(graph, loop, operands)
    state, scanned, captured = loop.split(operands)
    positions = enumerate(captured, 1 + len(state) + len(scanned))
    constants = tuple((position, x.constant) for position, x in positions if x.constant)
    computed = [*operands[:2], *state, *scanned, *(x for x in captured if not x.constant)]
    results = graph.repeat(graph, replace(loop, constants=constants), computed)
    stacks = zip(results[loop.carried :], loop.gathered, strict=True)
    return results[: loop.carried] + [_laid_along(x, output.walk) for x, output in stacks]


def _step_with_key(body: LoopBody, stream: int, graph: Graph, inputs: Sequence[Any]) -> list[Any]:
    """Adds a step whose random numbers are its own. The last input is the key around the loop."""
    with in_step(inputs[-1], stream, inputs[0]):
        return body(graph, inputs[:-1])


def _replace_pinned_sizes(x: Value) -> None:
    """Gives a value the plain numbers that a trace without free sizes would have given it."""
    x.spec = map_sizes(int, x.spec)
    if isinstance(x.constant, SizeTensor):
        x.constant = Literal(x.constant.array())


def _laid_along(x: Value, walk: Walk) -> Value:
    """Turns items that lie along the first axis into items that lie along `walk`."""
    ordered = compose.sliced(x, {0: slice(None, None, walk.direction)})
    return compose.move_axis(ordered, 0, walk.axis)


def _unroll(graph: Graph, loop: Loop, operands: Sequence[Any]) -> list[Any]:
    """Traces the body once for each step. Reading a computed condition ends a segment."""
    state, scanned, captured = loop.split(operands)
    trips, condition = graph.read(operands[0])[0].item(), operands[1]
    gathered: list[list[Value]] = [[] for _ in loop.gathered]
    budget, start = graph.unrollable, graph.traced
    with graph.holding({"state": state, "gathered": gathered, "others": [*scanned, *captured]}):
        for number in range(trips):
            if not read_condition(condition):
                break
            # A condition that no operator makes is most likely true at every step.
            steps = trips if condition.op is None and trips < OPEN_COUNT else number + 1
            if number and (graph.traced - start) * steps > budget * number:
                raise _TooLong("its steps are too many to trace")
            _check_steps(graph, trips if scanned else number + 1)
            slices = _slices(loop, scanned, number)
            inputs = [graph.constant(number, INT64), *state, *slices, *captured]
            condition, *results = loop.body(graph, inputs)
            graph.unrollable = budget - (graph.traced - start)
            state[:] = results[: loop.carried]
            for items, item in zip(gathered, results[loop.carried :], strict=True):
                items.append(item)
    return state + [
        compose.stack(items[:: output.walk.direction], output.walk.axis)
        if items
        else graph.constant(output.empty())
        for items, output in zip(gathered, loop.gathered, strict=True)
    ]


def _check_steps(graph: Graph, steps: int) -> None:
    if steps > limits.ITERATIONS and graph.repeat is None:
        raise _TooLong(f"a loop of over {limits.ITERATIONS:,} steps is followed only by a run")
    limits.check(steps, limits.ITERATIONS, "steps in a loop with sequences, or under any_size")


def _slices(loop: Loop, scanned: Sequence[Value], number: int) -> list[Value]:
    """What the step with this number reads of each scanned tensor."""
    slices = []
    for x, (axis, direction) in zip(scanned, loop.scanned, strict=True):
        index = range(x.shape[axis])[::direction][number]
        slices.append(compose.squeeze(compose.sliced(x, {axis: slice(index, index + 1)}), [axis]))
    return slices


def _is_better_unrolled(graph: Graph, loop: Loop, operands: Sequence[Value]) -> bool:
    try:
        try:
            _rehearse(graph, loop, operands, SHORT_LOOP_NODES)
        except _TooLong:
            if _is_steady(loop, operands):
                return False
            _rehearse(graph, loop, operands, limits.NODES - graph.traced)
    except (NeedsData, limits.Exceeded):
        return False
    return True


def _rehearse(graph: Graph, loop: Loop, operands: Sequence[Value], budget: int) -> None:
    """Raises NeedsData unless the loop unrolls without computed data, in about `budget` nodes."""
    scratch = Graph()
    scratch.traced, scratch.unrollable = graph.traced, budget
    _unroll(scratch, loop, [_copy_into(scratch, x) for x in operands])


def _copy_into(graph: Graph, x: Value) -> Value:
    """A value of another graph as a leaf of this one. Only a constant keeps its contents."""
    return Value(graph, x.spec, constant=x.constant)


def _is_steady(loop: Loop, operands: Sequence[Value]) -> bool:
    """Whether the plans of the loop's second step would serve its third.

    The first step does not count, since the first state often has a shape of its own. A body
    that needs computed data, or has a repeated loop inside, counts as steady: unrolling it would
    not save a segment.
    """
    state, scanned, captured = loop.split(operands)
    if operands[0].constant and operands[0].constant.array().item() < 3:
        return False
    keys = []
    for number in range(3):
        step = _StepRehearsal()
        counter = step.graph.constant(number, INT64)
        slices = _slices(loop, [_copy_into(step.graph, x) for x in scanned], number)
        varying = [counter, *state, *slices]
        inputs = [*map(step.hide, varying), *(_copy_into(step.graph, x) for x in captured)]
        try:
            results = loop.body(step.graph, inputs)
        except (NeedsData, limits.Exceeded):
            return True
        except (ModelError, UnsupportedError):  # The loop may end first, or need constants.
            return False
        if not all(isinstance(x, Value) for x in results):
            return False
        keys.append(([x.spec for x in state], step.reads, step.weights(results)))
        state = step.reveal(results[1 : 1 + loop.carried])
    return keys[1] == keys[2]


def _refuse_to_repeat(*_: object) -> list[Value]:
    raise NeedsData("only a run repeats a loop")


class _StepRehearsal:
    """Traces one step as a run would, with inputs whose contents are known only by reading them."""

    def __init__(self) -> None:
        self.graph = Graph(self._evaluate, _refuse_to_repeat)
        self.graph.is_loop_body, self.graph.unrollable = True, SHORT_LOOP_NODES
        self.reads: list[Hashable] = []
        """The keys of all that the trace has read, on which the step's plans would depend."""
        self._revealed: dict[Value, Value] = {}

    def hide(self, x: Value) -> Value:
        """A value like `x` that is no constant."""
        hidden = Value(self.graph, x.spec)
        self._revealed[hidden] = _copy_into(self.graph, x)
        return hidden

    def reveal(self, values: Sequence[Value]) -> list[Value]:
        """The same values, folded into constants wherever they would be had nothing been hidden."""
        revealed = self._revealed
        for x in ancestors(values, revealed):
            if x not in revealed:
                sources = (revealed[source] for source in x.inputs)
                revealed[x] = self.graph.add(x.op, *sources) if x.op and not x.constant else x
        return [revealed[x] for x in values]

    def weights(self, results: Sequence[Value]) -> list[Hashable]:
        """The keys of the large weights on the way to `results`, which only a constant has packed.

        They differ from step to step in a loop over the stacked layers of a network.
        """
        factors = [x.inputs[1] for x in ancestors(results) if isinstance(x.op, MatMul | Conv)]
        return [x.constant.key for x in self.reveal(factors) if x.constant and x.spec.size > SMALL]

    def _evaluate(self, _: Graph, values: Sequence[Value]) -> list[Array]:
        arrays = Graph().read(*self.reveal(values))
        self.reads += [Literal(array).key for array in arrays]
        return arrays
