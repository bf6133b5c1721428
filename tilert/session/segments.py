"""Runs a model one segment at a time, and traces it only where no cached segment fits.

A segment ends where the trace must read computed data, for a shape or a branch. Most models are one
segment. A trace is deterministic, so the first segment is cached under the run's signature, and
each later one under the segment before it and the values that were read there.

The arrays of a run are numbered in the order they appear: the inputs, then each segment's outputs.
Take a model that slices x (array 0) to a length that it computes from x. Its first segment makes
the length (array 1), which the trace reads. The second makes the slice (array 2) from array 0, and
is planned once for each length that occurs.

A loop that is not unrolled is a segment too, and the one before it makes the loop's operands. Each
step is a run of the loop's body, through a cache of its own. The segment after a loop is cached
under the shapes of the loop's results, so the number of steps matters only if it shows in those.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, Generic, NamedTuple, Protocol, TypeVar
from weakref import proxy

import numpy as np

from tilert.errors import ModelError
from tilert.graph.constant import Literal
from tilert.graph.core import Evaluate, Graph, Repeat, Value, ancestors
from tilert.graph.loops import Loop
from tilert.graph.subgraphs import extract, stand_ins, still_needed, worth_keeping
from tilert.model.arguments import loaded
from tilert.ops.base import TensorSpec
from tilert.region import Array
from tilert.runtime.ports import Input
from tilert.scheduler.plan import Plan
from tilert.session.engine import Engine, Placement

CACHED_SEGMENTS = 64
"""The most segments that a cache keeps, dropping the least recently used. There is a limit because
each holds a plan, and the constants that only its shapes need."""

_numbers = count()


class RunSignature(NamedTuple):
    """All that a run's first segment depends on, and so that segment's key in the cache."""

    specs: tuple[TensorSpec, ...]
    """The shape and type of each input."""
    names: tuple[str, ...]
    """The outputs that are asked for."""
    placement: Placement
    reserved_bytes: int = 0
    """The part of the memory limit that is kept for writing the outputs."""


class Traceable(Protocol):
    """A Model, or the body of a Loop."""

    def trace(
        self, specs: Sequence[TensorSpec], evaluate: Evaluate, names: Sequence[str], repeat: Repeat
    ) -> Graph: ...


Traced = TypeVar("Traced", bound=Traceable)


class Planned(Protocol):
    """A segment's graph once it has a plan. The run's `Execute` function knows how to run it."""

    @property
    def plan(self) -> Plan: ...


class LoopSegment(NamedTuple):
    """A loop, with the planned segments of its body. `loops.py` runs it."""

    steps: "SegmentCache[Loop]"
    specs: tuple[TensorSpec, ...]
    """The shape and type of each operand."""

    @property
    def plan(self) -> Plan:
        raise AssertionError("a loop is never the first segment, whose plan alone is asked for")


class Segment(NamedTuple):
    """A part of a model that runs as one plan or loop, and the numbers of the arrays it touches."""

    number: int
    compiled: Planned
    inputs: tuple[int, ...]
    """The arrays that its plan reads."""
    results: tuple[int, ...]
    """The arrays that the trace reads after it. For the final segment, the model's outputs."""
    freed: tuple[int, ...]
    """The arrays that nothing needs once it has run."""
    final: bool
    stand_ins: frozenset[str]
    """The unknown operators that its outputs depend on, for which dummy nodes stand in."""


Planner = Callable[[Engine, Graph, Placement, int], Planned]
"""Plans a segment's graph, given a RunSignature's `placement` and the bytes to keep free."""
Execute = Callable[[Segment, list[Input]], list[Any]]
"""Runs a segment on its inputs, and gives its outputs. For the final segment, an output may be the
Sink that it was written to."""


class SegmentCache(Generic[Traced]):
    """The planned segments of one model, and the loop that runs a model through them."""

    def __init__(self, model: Traced, engine: Engine, planner: Planner) -> None:
        # Attributes are freed in this order. The plans go first, so that the engine's finalizer
        # finds them gone and has the workers forget them.
        self._cache: OrderedDict[Hashable, Segment] = OrderedDict()
        self.model, self.engine, self.planner = model, engine, planner

    def run(self, signature: RunSignature, inputs: Sequence[Input], execute: Execute) -> list[Any]:
        """Returns the model's outputs. It follows cached segments, and traces if one is missing."""
        state = _RunState(signature, list(inputs), execute)
        # A loop's body may be traced, and refused, in a cached segment. The model's trace then
        # meets the same error, and adds the nodes and the inputs that it arose from.
        with suppress(ModelError):
            while segment := self._find(state.key):
                results = state.advance(segment)
                if segment.final:
                    return results
        try:
            return _SegmentTracer(self, state).finish()
        finally:
            # A graph has reference cycles, so it lingers until it is collected. It refers to the
            # state, which must not keep the run's arrays alive that long.
            vars(state).clear()

    def first(self, signature: RunSignature) -> Segment:
        """Plans the first segment, or finds it in the cache, and returns it without running it."""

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
    """Ends a run as soon as its first segment is about to be executed."""

    def __init__(self, segment: Segment) -> None:
        self.segment = segment


class _RunState:
    """How far one run has come: its arrays by number, and the key of its next segment."""

    def __init__(self, signature: RunSignature, arrays: list[Any], execute: Execute) -> None:
        self.signature, self.arrays, self._execute = signature, arrays, execute
        self.key: Hashable = signature
        """The key under which the next segment is cached."""
        self.done = 0
        """How many segments have run, not counting the final one."""

    def advance(self, segment: Segment) -> list[Array]:
        """Runs a segment, frees the arrays that are no longer needed, and returns its results."""
        arrays = self.arrays
        arrays += (made := self._execute(segment, [arrays[number] for number in segment.inputs]))
        for number in segment.freed:
            arrays[number] = None
        for number in segment.results:
            # The trace reads an input itself here, and that may still be in a file.
            if number < len(specs := self.signature.specs):
                arrays[number] = loaded(arrays[number], specs[number].dtype)
        results = [arrays[number] for number in segment.results]
        if isinstance(segment.compiled, LoopSegment):
            self.key = segment.number, *((array.shape, array.dtype) for array in made)
        elif not segment.final:
            self.key = segment.number, *(Literal(array).key for array in results)
        self.done += not segment.final
        return results


class _SegmentTracer:
    """Traces a model from its start, and plans, caches and runs each segment as it ends.

    Segments that the run has already taken from the cache are replayed: the trace is given their
    results, and they are not run again.
    """

    def __init__(self, segments: SegmentCache[Any], state: _RunState) -> None:
        self._segments: SegmentCache[Traceable] = proxy(segments)
        self._state = state
        self._replays = state.done
        """How many of the coming segments have run already."""
        self._numbers: dict[Value, int] = {}
        """The number of the array that holds each value computed so far."""
        self._carried: set[Value] = set()
        """The values that are kept only as inputs of later segments, and so may be freed. A value
        that the trace has read is not among them, since a replay needs it again. Nor is a
        loop's result, which no later segment could compute again."""
        self._array_count = len(state.signature.specs)

    def finish(self) -> list[Array]:
        """Traces and runs the rest of the model, and returns its outputs."""
        specs, names, *_ = self._state.signature
        graph = self._segments.model.trace(specs, self._evaluate, names, self._repeat)
        return self._end_segment(graph, list(graph.outputs.values()), graph.outputs, final=True)

    def _evaluate(self, graph: Graph, values: Sequence[Value]) -> list[Array]:
        """Computes values that the trace wants to read, and keeps those it will need later."""
        return self._end_segment(graph, values, self._outputs_for(graph, values), final=False)

    def _repeat(self, graph: Graph, loop: Loop, operands: Sequence[Value]) -> list[Value]:
        """Ends a segment that computes a loop's operands, and then runs the loop as the next."""
        # A constant gets a Value of its own, so that later segments still take it as a constant.
        operands = [graph.constant(x.constant) if x.constant else x for x in operands]
        with graph.holding({"operands": operands}):
            self._end_segment(graph, (), self._outputs_for(graph, operands), final=False)
        inputs, freed = tuple(self._numbers[x] for x in operands), self._drop_unneeded(graph)
        state, segments = self._state, self._segments
        if self._replays:
            self._replays -= 1
        else:
            steps = SegmentCache(loop, segments.engine, segments.planner)
            compiled = LoopSegment(steps, tuple(x.spec for x in operands))
            segment = Segment(next(_numbers), compiled, inputs, (), freed, False, frozenset())
            segments.add(state.key, segment)
            state.advance(segment)
        made = self._next_numbers(loop.carried + len(loop.gathered))
        arrays = (state.arrays[number] for number in made)
        results = [Value(graph, TensorSpec(array.shape, array.dtype)) for array in arrays]
        self._numbers.update(zip(results, made, strict=True))
        return results

    def _outputs_for(self, graph: Graph, values: Sequence[Value]) -> dict[str, Value]:
        """What a segment must give: those of `values` that no array holds, and what is kept."""
        self._number_inputs(graph)
        wanted = dict.fromkeys([*values, *worth_keeping(graph, values, self._numbers)])
        new = [value for value in wanted if value not in self._numbers]
        return {f"{x.name or 'tensor'}#{self._array_count + n}": x for n, x in enumerate(new)}

    def _next_numbers(self, count: int) -> range:
        """The numbers of the arrays that the next segment makes."""
        self._array_count += count
        return range(self._array_count - count, self._array_count)

    def _end_segment(
        self, graph: Graph, values: Sequence[Value], outputs: dict[str, Value], *, final: bool
    ) -> list[Array]:
        """Makes a segment that computes `outputs`, runs it, and returns the arrays of `values`."""
        self._number_inputs(graph)
        part, sources = extract(outputs, self._numbers)
        inputs = tuple(self._numbers[value] for value in sources)
        made = self._next_numbers(len(outputs))
        self._numbers.update(zip(outputs.values(), made, strict=True))
        wanted = tuple(made if final else (self._numbers[value] for value in values))
        self._carried = {*self._carried, *outputs.values()} - {*values}
        freed = () if final else self._drop_unneeded(graph)
        state = self._state
        if self._replays:
            self._replays -= 1
            return [state.arrays[number].copy() for number in wanted]
        unknown = stand_ins(ancestors(part.outputs.values()))
        engine, (*_, placement, reserved) = self._segments.engine, state.signature
        compiled = self._segments.planner(engine, part, placement, reserved * final)
        segment = Segment(next(_numbers), compiled, inputs, wanted, freed, final, unknown)
        self._segments.add(state.key, segment)
        results = state.advance(segment)
        # What a trace reads may become a constant of a plan, and must not be the caller's array.
        return results if final else [array.copy() for array in results]

    def _drop_unneeded(self, graph: Graph) -> tuple[int, ...]:
        """Forgets the carried values that the trace is done with, and returns their numbers.

        Otherwise a loop would keep its state from every iteration.
        """
        freed = self._carried.difference(still_needed(graph, self._numbers))
        self._carried -= freed
        return tuple(map(self._numbers.pop, freed))

    def _number_inputs(self, graph: Graph) -> None:
        for number, value in enumerate(graph.inputs.values()):
            self._numbers.setdefault(value, number)
