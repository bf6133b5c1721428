"""A loop that a trace hands to whoever runs it, so that its body is not traced for every step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilert.dtypes import BOOL, INT64
from tilert.errors import ModelError, UnsupportedError
from tilert.graph.constant import Constant
from tilert.graph.core import Evaluate, Graph, Repeat, Value
from tilert.ops.base import TensorSpec, require
from tilert.region import Array
from tilert.sizes import SizeTracker

ENDLESS = 2**63 - 1
"""The trip count of a loop that only its condition ends."""
FIRST_CAPACITY = 16
"""How many steps a gathered output has room for at first, if the loop may end early."""

LoopBody: TypeAlias = Callable[[Graph, Sequence[Any]], list[Any]]
"""Adds one step to any graph. It takes the step's number, the state, a slice of each scanned tensor
and the captured values. It gives whether to go on, the next state, and an item of each gathered
output. It refers to no Value, since it outlives the trace that made it."""
Allocate: TypeAlias = Callable[[TensorSpec], Array]
"""Gives a dense array whose cells are not set yet."""


class Walk(NamedTuple):
    """The axis of a tensor that has one slice for each step of a loop."""

    axis: int = 0
    direction: int = 1
    """1 if the first step has the first slice, and -1 if it has the last."""


class Gathered(NamedTuple):
    """An output that stacks one item from each step."""

    name: str
    walk: Walk = Walk()
    declared: TensorSpec | None = None
    """The output of a loop that takes no step, if the model says what that is."""

    def empty(self) -> Array:
        if self.declared is None:
            raise UnsupportedError(
                f'the loop never runs, and the type of "{self.name}" is not declared'
            )
        return np.empty(*self.declared)


@dataclass(frozen=True)
class Loop:
    """A loop of any format.

    Its operands are the trip count, the first condition, the first state, the scanned tensors and
    the captured values. Its results are the last state and the gathered outputs.

    The running sum of the rows of x, each scaled by w, has the operands (len(x), True, 0, x, w).
    Its body takes (number, sum, row, w), and gives (True, sum + row * w, sum + row * w).
    """

    body: LoopBody
    carried: int
    """How many values the state has."""
    scanned: tuple[Walk, ...] = ()
    gathered: tuple[Gathered, ...] = ()
    constants: tuple[tuple[int, Constant], ...] = ()
    """The captured values that are constants, by rising position among the body's inputs. They are
    not among the operands, and so the body's plans can pack them as weights."""

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """The state, the scanned tensors and the captured values among the operands."""
        rest, end = list(operands[2:]), self.carried + len(self.scanned)
        return rest[: self.carried], rest[self.carried : end], rest[end:]

    def trace(
        self,
        specs: Sequence[TensorSpec],
        evaluate: Evaluate | None = None,
        names: Sequence[str] | None = None,
        repeat: Repeat | None = None,
        sizes: SizeTracker | None = None,
    ) -> Graph:
        """The graph of one step, for inputs of `specs`. It has all outputs, whatever `names`."""
        graph = Graph(evaluate, repeat, sizes)
        graph.is_loop_body = True
        inputs = [graph.input(f"input {n}", spec) for n, spec in enumerate(specs)]
        for position, constant in self.constants:
            inputs.insert(position, graph.constant(constant))
        results = self.body(graph, inputs)
        if not all(isinstance(x, Value) for x in results):
            raise UnsupportedError("its body turns a tensor into a sequence or an empty optional")
        _require_condition(results[0].spec)
        graph.outputs = {f"output {n}": x for n, x in enumerate(results)}
        return graph

    def run(
        self,
        operands: Sequence[Array],
        step: Callable[[list[Array]], list[Array]],
        allocate: Allocate = lambda spec: np.empty(*spec),
    ) -> list[Array]:
        """Takes all steps. `step` computes the outputs of `trace` from its inputs.

        A gathered output comes with its items along the first axis, in the order of the steps.
        """
        trips, condition = operands[0].item(), operands[1]
        _require_condition(TensorSpec(condition.shape, condition.dtype))
        state, scanned, captured = self.split(operands)
        walks = zip(scanned, self.scanned, strict=True)
        rows = [np.moveaxis(x, axis, 0)[::direction] for x, (axis, direction) in walks]
        first_capacity = trips if rows else min(trips, FIRST_CAPACITY)
        stacks = [_Stack(output, first_capacity, trips, allocate) for output in self.gathered]
        for number in range(trips):
            if not condition.item():
                break
            slices = [x[number, ...] for x in rows]
            condition, *results = step([np.array(number, INT64), *state, *slices, *captured])
            state = results[: self.carried]
            for stack, item in zip(stacks, results[self.carried :], strict=True):
                stack.append(item)
        return state + [stack.array() for stack in stacks]


class _Stack:
    """The items of a gathered output so far, in one array that doubles whenever it is full."""

    def __init__(
        self, output: Gathered, first_capacity: int, most: int, allocate: Allocate
    ) -> None:
        self._output, self._allocate = output, allocate
        self._first_capacity, self._most = first_capacity, most
        self._items: Array = np.empty(0)
        self._count = 0

    def append(self, item: Array) -> None:
        items, count = self._items, self._count
        if count and (item.shape, item.dtype) != (items.shape[1:], items.dtype):
            raise ModelError(
                f'"{self._output.name}" is {TensorSpec(items.shape[1:], items.dtype)} at first, '
                f"but {TensorSpec(item.shape, item.dtype)} at step {count}"
            )
        if count == len(items):
            capacity = min(2 * count, self._most) or self._first_capacity
            self._items = self._allocate(TensorSpec((capacity, *item.shape), item.dtype))
            if count:
                self._items[:count] = items
        self._items[count, ...] = item
        self._count += 1

    def array(self) -> Array:
        return self._items[: self._count] if self._count else self._output.empty()


def _require_condition(spec: TensorSpec) -> None:
    require((spec.size, spec.dtype) == (1, BOOL), "its condition must be a single bool")
