"""A graph, subgraph or function once it has been read: checked, in order, and free of protobuf."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from tilert.errors import ModelError
from tilert.graph.constant import Constant
from tilert.model.base import Port


@dataclass(frozen=True, eq=False, slots=True)
class BodyNode:
    """A node. An input or output that is left out has the name ""."""

    name: str
    op_type: str
    opset: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    lower: Callable[..., Any]
    """Called as an importer is, with `attributes` and `subgraphs` as keywords."""
    attributes: dict[str, Any]
    subgraphs: dict[str, "Body"]
    tensors_only: bool

    def reads(self) -> list[str]:
        """Its inputs, and what its subgraphs take from around them."""
        captured = (name for body in self.subgraphs.values() for name in body.captures)
        return [name for name in (*self.inputs, *captured) if name]


class BodySchedule(NamedTuple):
    """What it takes to compute some of a body's tensors."""

    constants: dict[str, Constant]
    steps: list[tuple[BodyNode, list[str]]]
    """Each with the names that nothing needs after it."""


@dataclass(eq=False)
class Body:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: dict[str, Constant]
    steps: list[BodyNode]
    declared: dict[str, Port]
    """The tensors whose types the file states."""
    captures: tuple[str, ...] = field(init=False)
    """The names that it uses without defining them."""

    def __post_init__(self) -> None:
        made = [name for step in self.steps for name in step.outputs]
        defined = _distinct([*self.inputs, *self.constants, *made])
        used = [*(name for step in self.steps for name in step.reads()), *self.outputs]
        self.captures = tuple(name for name in dict.fromkeys(used) if name and name not in defined)
        self.steps = _in_order(self.steps)
        self._usual = self._schedule(self.outputs)

    def schedule(self, names: Sequence[str]) -> BodySchedule:
        return self._usual if tuple(names) == self.outputs else self._schedule(names)

    def require_defined(self, around: Container[str] = ()) -> None:
        for name in self.captures:
            if name not in around:
                users = (f'node "{step.name}"' for step in self.steps if name in step.reads())
                raise ModelError(f'{next(users, "an output")} needs "{name}", which nothing makes')

    def _schedule(self, names: Sequence[str]) -> BodySchedule:
        needed, steps = {*names} - {""}, []
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.outputs):
                reads = step.reads()
                steps.append((step, list({*reads, *step.outputs} - needed)))
                needed.update(reads)
        constants = {name: value for name, value in self.constants.items() if name in needed}
        return BodySchedule(constants, steps[::-1])


def _distinct(names: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for name in filter(None, names):
        if name in found:
            raise ModelError(f'two tensors are called "{name}"')
        found.add(name)
    return found


def _in_order(steps: list[BodyNode]) -> list[BodyNode]:
    """Sorted only if they must be: converters to float16 are known to append their casts."""
    makers = {name: index for index, step in enumerate(steps) for name in step.outputs}
    needs = {i: [makers[x] for x in step.reads() if x in makers] for i, step in enumerate(steps)}
    if all(source < index for index, sources in needs.items() for source in sources):
        return steps
    try:
        return [steps[index] for index in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        raise ModelError(f'node "{steps[error.args[1][0]].name}" needs its own output') from None
