"""Runs a model a segment at a time, tracing only where no cached plan fits.

A segment ends where the trace reads data. Most models are one segment. The arrays of a run are
numbered in the order they appear: the inputs, then each segment's outputs. A trace is
deterministic, so a segment is known by the one before it and the values read there.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from itertools import count
from typing import Any, NamedTuple, Protocol
from weakref import proxy

import numpy as np

from tilert.graph.constant import Literal
from tilert.graph.core import Graph, Value, ancestors
from tilert.graph.subgraphs import extract, stand_ins, still_needed, worth_keeping
from tilert.model.arguments import loaded
from tilert.model.base import Model
from tilert.ops.base import TensorSpec
from tilert.region import Array
from tilert.runtime.ports import Input
from tilert.scheduler.plan import Plan
from tilert.session.engine import Engine

CACHED_SEGMENTS = 64
"""Each holds a plan and the constants that only its shapes need."""

_numbers = count()


class RunSignature(NamedTuple):
    """All that the first segment depends on."""

    specs: tuple[TensorSpec, ...]
    names: tuple[str, ...]
    isolated: bool
    reserved_bytes: int = 0
    """The part of the memory limit that is kept for writing the outputs."""


class Planned(Protocol):
    """A segment's graph once it has a plan. The run's `Execute` function knows how to run it."""

    @property
    def plan(self) -> Plan: ...


class Segment(NamedTuple):
    number: int
    compiled: Planned
    inputs: tuple[int, ...]
    """The arrays that are its inputs."""
    results: tuple[int, ...]
    """The arrays that the trace reads after it, or the model's outputs."""
    freed: tuple[int, ...]
    """The arrays that nothing needs after it."""
    final: bool
    stand_ins: frozenset[str]
    """The unknown operators that it depends on."""


Planner = Callable[[Engine, Graph, bool, int], Planned]
"""Plans a segment's graph, given a RunSignature's `isolated` and the bytes to keep free."""
Execute = Callable[[Segment, list[Input]], list[Any]]
"""Gives arrays. For the last segment, it may give the Sinks that they went to."""


class SegmentCache:
    def __init__(self, model: Model, engine: Engine, planner: Planner) -> None:
        # Attributes are freed in this order. The plans go first, so that the engine's finalizer
        # finds them gone and has the workers forget them.
        self._cache: OrderedDict[Hashable, Segment] = OrderedDict()
        self.model, self.engine, self.planner = model, engine, planner

    def run(self, signature: RunSignature, inputs: Sequence[Input], execute: Execute) -> list[Any]:
        state = _RunState(signature, list(inputs), execute)
        while segment := self._find(state.key):
            results = state.advance(segment)
            if segment.final:
                return results
        try:
            return _SegmentTracer(self, state).finish()
        finally:
            vars(state).clear()  # a graph is full of cycles, and must not hold on to arrays

    def first(self, signature: RunSignature) -> Segment:
        """The first segment, which is not run."""

        def stop(segment: Segment, _: list[Input]) -> list[Array]:
            raise _FirstSegmentFound(segment)

        try:
            self.run(signature, [np.empty(0)] * len(signature.specs), stop)
        except _FirstSegmentFound as stopped:
            return stopped.segment
        raise AssertionError("every run has a segment")

    def add(self, key: Hashable, segment: Segment) -> None:
        with self.engine.lock:
            self._cache[key] = segment
            if len(self._cache) > CACHED_SEGMENTS:
                self._cache.popitem(last=False)

    def clear(self) -> None:
        with self.engine.lock:
            self._cache.clear()

    def _find(self, key: Hashable) -> Segment | None:
        with self.engine.lock:
            if segment := self._cache.get(key):
                self._cache.move_to_end(key)
            return segment


class _FirstSegmentFound(Exception):
    def __init__(self, segment: Segment) -> None:
        self.segment = segment


class _RunState:
    """The state of one run."""

    def __init__(self, signature: RunSignature, arrays: list[Any], execute: Execute) -> None:
        self.signature, self.arrays, self._execute = signature, arrays, execute
        self.key: Hashable = signature
        """That of the next segment."""
        self.done = 0

    def advance(self, segment: Segment) -> list[Array]:
        arrays = self.arrays
        arrays += self._execute(segment, [arrays[number] for number in segment.inputs])
        for number in segment.freed:
            arrays[number] = None
        for number in segment.results:
            if number < len(specs := self.signature.specs):  # the trace reads an input's values
                arrays[number] = loaded(arrays[number], specs[number].dtype)
        results = [arrays[number] for number in segment.results]
        if not segment.final:
            self.key = segment.number, *(Literal(array).key for array in results)
            self.done += 1
        return results


class _SegmentTracer:
    """Traces from the start. Segments that this run has already been through are not run again."""

    def __init__(self, segments: SegmentCache, state: _RunState) -> None:
        self._segments: SegmentCache = proxy(segments)
        self._state = state
        self._replays = state.done
        self._numbers: dict[Value, int] = {}
        self._carried: set[Value] = set()
        """Those kept only for later segments. What the trace has read stays, for replays."""
        self._array_count = len(state.signature.specs)

    def finish(self) -> list[Array]:
        specs, names, *_ = self._state.signature
        graph = self._segments.model.trace(specs, self._evaluate, names)
        return self._end_segment(graph, list(graph.outputs.values()), graph.outputs, final=True)

    def _evaluate(self, graph: Graph, values: Sequence[Value]) -> list[Array]:
        self._number_inputs(graph)
        wanted = dict.fromkeys([*values, *worth_keeping(graph, values, self._numbers)])
        new = [value for value in wanted if value not in self._numbers]
        outputs = {f"{x.name or 'tensor'}#{self._array_count + n}": x for n, x in enumerate(new)}
        return self._end_segment(graph, values, outputs, final=False)

    def _end_segment(
        self, graph: Graph, values: Sequence[Value], outputs: dict[str, Value], *, final: bool
    ) -> list[Array]:
        self._number_inputs(graph)
        part, sources = extract(outputs, self._numbers)
        inputs = tuple(self._numbers[value] for value in sources)
        made = range(self._array_count, self._array_count + len(outputs))
        self._array_count = made.stop
        self._numbers.update(zip(outputs.values(), made, strict=True))
        wanted = tuple(made if final else (self._numbers[value] for value in values))
        self._carried = {*self._carried, *outputs.values()} - {*values}
        freed = () if final else self._drop_unneeded(graph)
        state = self._state
        if self._replays:
            self._replays -= 1
            return [state.arrays[number].copy() for number in wanted]
        unknown = stand_ins(ancestors(part.outputs.values()))
        engine, (*_, isolated, reserved) = self._segments.engine, state.signature
        compiled = self._segments.planner(engine, part, isolated, reserved * final)
        segment = Segment(next(_numbers), compiled, inputs, wanted, freed, final, unknown)
        self._segments.add(state.key, segment)
        results = state.advance(segment)
        # What a trace reads may become a constant of a plan, and must not be the caller's array.
        return results if final else [array.copy() for array in results]

    def _drop_unneeded(self, graph: Graph) -> tuple[int, ...]:
        """Lets go of what the trace is done with, or a loop would keep its state of every step."""
        freed = self._carried.difference(still_needed(graph, self._numbers))
        self._carried -= freed
        return tuple(map(self._numbers.pop, freed))

    def _number_inputs(self, graph: Graph) -> None:
        for number, value in enumerate(graph.inputs.values()):
            self._numbers.setdefault(value, number)
