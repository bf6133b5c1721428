"""Runs a model one segment at a time, and traces it only where no cached segment fits.

A segment ends where the trace must read computed data, for a shape or a branch. Most models are one
segment. A trace is deterministic, so the first segment is cached under the run's signature, and
each later one under the segment before it and the values that were read there. Free sizes are left
out of both keys: of the segments under one key, a run takes the first whose guards it passes.

The arrays of a run are numbered in the order they appear: the inputs, then each segment's outputs.
Take a model that slices x (array 0) to a length that it computes from x. Its first segment makes
the length (array 1), which the trace reads. The second makes the slice (array 2) from array 0, and
has the length as one more free size.

A loop that is not unrolled is a segment too, and the one before it makes the loop's operands. Each
step is a run of the loop's body, through a cache of its own. The segment after a loop is cached
under the shapes of the loop's results, so the number of steps matters only if it shows in those.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, Generic, NamedTuple, Protocol, TypeVar
from weakref import proxy

import numpy as np

from tilert import debug
from tilert.errors import MemoryLimitError, ModelError
from tilert.graph.constant import Literal
from tilert.graph.core import Evaluate, Graph, Repeat, Value, ancestors
from tilert.graph.free_sizes import Declared, with_symbols, without_free_sizes
from tilert.graph.loops import Loop
from tilert.graph.size_tensors import can_hold_sizes
from tilert.graph.subgraphs import extract, stand_ins, still_needed, worth_keeping
from tilert.model.arguments import loaded
from tilert.model.base import Model
from tilert.ops.base import TensorSpec
from tilert.region import Array
from tilert.runtime.ports import Input
from tilert.scheduler.plan import Plan
from tilert.session.engine import Engine
from tilert.session.plans import Placement
from tilert.session.shortcut import Shortcut
from tilert.sizes import Evaluator, SizeTracker, map_sizes

CACHED_SEGMENTS = 64
"""The most segments that a cache keeps, dropping the least recently used. There is a limit because
each holds plans, and the constants that only its shapes need."""

_numbers = count()


class RunSignature(NamedTuple):
    """All that a run's first segment depends on, and so that segment's key in the cache."""

    specs: tuple[Any, ...]
    """The shape and type of each input. In the key, a free size is None."""
    names: tuple[str, ...]
    """The outputs that are asked for."""
    placement: Placement
    has_files: bool = False
    """Whether an input or a destination may be a chunked array."""


class Traceable(Protocol):
    """A Model, or the body of a Loop."""

    def trace(
        self,
        specs: Sequence[TensorSpec],
        evaluate: Evaluate,
        names: Sequence[str],
        repeat: Repeat,
        sizes: SizeTracker | None,
    ) -> Graph: ...


Traced = TypeVar("Traced", bound=Traceable)


class Planned(Protocol):
    """A segment's graph once it has a plan. The run's `Execute` function knows how to run it."""

    def plan(self, values: Sequence[int]) -> Plan: ...


class LoopSegment(NamedTuple):
    """A loop, with the planned segments of its body. `loops.py` runs it."""

    steps: "SegmentCache[Loop]"
    specs: tuple[TensorSpec, ...]
    """The shape and type of each operand."""

    def plan(self, values: Sequence[int]) -> Plan:
        raise AssertionError("a loop is never the first segment, whose plan alone is asked for")


class Segment(NamedTuple):
    """A part of a model that runs as one plan or loop, and the numbers of the arrays it touches."""

    number: int
    compiled: Planned
    guards: Evaluator | None
    """What it assumes of the free sizes so far, if there are any."""
    inputs: tuple[int, ...]
    """The arrays that its plan reads."""
    results: tuple[int, ...]
    """The arrays that the trace reads after it. For the final segment, the model's outputs."""
    freed: tuple[int, ...]
    """The arrays that nothing needs once it has run."""
    final: bool
    stand_ins: frozenset[str] = frozenset()
    """The unknown operators that its outputs depend on, for which dummy nodes stand in."""


Planner = Callable[[Engine, Graph, Placement, bool], Planned]
"""Plans a segment's graph, given a RunSignature's `placement` and `has_files`."""
Execute = Callable[[Segment, list[int], list[Input]], list[Any]]
"""Runs a segment, given the values of the free sizes and its inputs, and gives its outputs. For the
final segment, an output may be the Sink that it was written to."""


class SegmentCache(Generic[Traced]):
    """The planned segments of one model, and the loop that runs a model through them."""

    def __init__(self, model: Traced, engine: Engine, planner: Planner) -> None:
        # Attributes are freed in this order. The plans go first, so that the engine's finalizer
        # finds them gone and has the workers forget them.
        self._cache: OrderedDict[Hashable, list[Segment]] = OrderedDict()
        self.shortcut: Shortcut | None = None
        self.latest: RunSignature | None = None
        """A Session makes a shortcut when a run has the signature of the one before."""
        self.model, self.engine, self.planner = model, engine, planner
        self._plain: tuple[RunSignature, ...] = ()
        """The latest runs that could be traced only with plain numbers."""

    def run(
        self,
        signature: RunSignature,
        inputs: Sequence[Input],
        execute: Execute,
        declared: Declared | None = None,
    ) -> list[Any]:
        """Returns the model's outputs. It follows cached segments, and traces if one is missing.

        `declared` tells which sizes are free. If it is None, not even those read from data are.
        For a random model, `inputs` end with the run's key, of which the signature says nothing.
        """
        declared = None if signature in self._plain else declared
        state = _RunState(signature, declared, list(inputs), execute)
        # A loop's body may be traced, and refused, in a cached segment. The model's trace then
        # meets the same error, and adds the nodes and the inputs that it arose from.
        with suppress(ModelError):
            while segment := self._find(state.key, state.values):
                results = state.advance(segment)
                if segment.final:
                    return results
        tracer = _SegmentTracer(self, state)
        try:
            return tracer.finish()
        except Exception as error:
            if not tracer.may_blame_sizes(error):
                raise
            debug.show(debug.Level.PLANS, partial("New trace, in numbers: {!r}".format, error))
        finally:
            # A graph has reference cycles, so it lingers until it is collected. It refers to the
            # state, which must not keep the run's arrays alive that long.
            vars(state).clear()
        results = self.run(signature, inputs, execute)
        self._plain = signature, *self._plain[: CACHED_SEGMENTS - 1]
        return results

    def first(
        self, signature: RunSignature, declared: Declared | None = None
    ) -> tuple[Segment, list[int]]:
        """The first segment and the values of its free sizes. It runs nothing."""

        has_key = isinstance(self.model, Model) and self.model.is_random
        try:
            self.run(signature, [np.empty(0)] * (len(signature.specs) + has_key), _stop, declared)
        except _FirstSegmentFound as stopped:
            segment, values = stopped.args
        return segment, values

    def add(self, key: Hashable, segment: Segment) -> None:
        with self.engine.lock:
            self._cache.setdefault(key, []).insert(0, segment)
            self._cache.move_to_end(key)
            if sum(map(len, self._cache.values())) > CACHED_SEGMENTS:
                oldest, segments = next(iter(self._cache.items()))
                if segments.pop() and not segments:
                    del self._cache[oldest]

    def clear(self) -> None:
        with self.engine.lock:
            self._cache.clear()
            self.shortcut = None

    def _find(self, key: Hashable, values: list[int]) -> Segment | None:
        with self.engine.lock:
            segments = self._cache.get(key, [])
            for number, segment in enumerate(segments):
                if segment.guards is None or segment.guards(values) is not None:
                    self._cache.move_to_end(key)
                    if number:
                        segments.insert(0, segments.pop(number))
                    return segment
            if guards := segments and segments[0].guards:
                debug.show(debug.Level.PLANS, lambda: f"New trace: {guards.objection(values)}")
            return None


class _FirstSegmentFound(Exception):
    """Ends a run as soon as its first segment is about to be executed."""


def _stop(segment: Segment, values: list[int], _: list[Input]) -> list[Array]:
    raise _FirstSegmentFound(segment, values)


class _RunState:
    """How far one run has come: its arrays by number, and the key of its next segment."""

    def __init__(
        self,
        signature: RunSignature,
        declared: Declared | None,
        arrays: list[Any],
        execute: Execute,
    ) -> None:
        self.values: list[int] = []
        """The values of the free sizes: the inputs', then the integers that the trace has read."""
        self.has_free_sizes = declared is not None
        if declared:
            masked, self.values = without_free_sizes(signature.specs, declared)
            signature = RunSignature(masked, *signature[1:])
        self.signature, self.arrays, self._execute = signature, arrays, execute
        self.input_count = len(arrays)
        self.key: Hashable = signature, self.has_free_sizes
        """The key under which the next segment is cached."""
        self.done = 0
        """How many segments have run, not counting the final one."""
        self.is_running, self.will_run = False, execute is not _stop

    def advance(self, segment: Segment) -> list[Array]:
        """Runs a segment, frees the arrays that are no longer needed, and returns its results."""
        arrays, self.is_running = self.arrays, True
        arrays += (made := self._execute(segment, self.values, [arrays[n] for n in segment.inputs]))
        for number in segment.freed:
            arrays[number] = None
        for number in segment.results:
            # The trace reads an input itself here, and that may still be in a file.
            if number < len(specs := self.signature.specs):
                arrays[number] = loaded(arrays[number], specs[number][1])
        results = [arrays[number] for number in segment.results]
        if isinstance(segment.compiled, LoopSegment):
            self.key = segment.number, *((array.shape, array.dtype) for array in made)
        elif not segment.final:
            self.key = segment.number, *map(self._read, results)
        self.done += not segment.final
        self.is_running = False
        return results

    def _read(self, array: Array) -> Hashable:
        """What the next segment's key holds of an array. Its cells may be free sizes instead."""
        if not (self.has_free_sizes and can_hold_sizes(array)):
            return Literal(array).key
        self.values += array.reshape(-1).tolist()
        return array.shape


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
        self._array_count = state.input_count
        self._sizes = SizeTracker() if state.has_free_sizes else None

    def finish(self) -> list[Array]:
        """Traces and runs the rest of the model, and returns its outputs."""
        specs, names, *_ = self._state.signature
        model, sizes = self._segments.model, self._sizes
        if sizes:
            ports = model.inputs if isinstance(model, Model) else ()
            specs = with_symbols(specs, self._state.values, sizes, ports)
        graph = model.trace(specs, self._evaluate, names, self._repeat, sizes)
        return self._end_segment(graph, list(graph.outputs.values()), graph.outputs, final=True)

    def may_blame_sizes(self, error: Exception) -> bool:
        """Whether a trace with plain numbers might do better, or word the error better."""
        is_of_run = self._state.is_running and not isinstance(error, ModelError)
        has_symbols = self._sizes is not None and bool(self._sizes.values)
        return has_symbols and not (is_of_run or isinstance(error, MemoryLimitError))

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
        specs = map_sizes(int, tuple(x.spec for x in operands))
        if self._replays:
            self._replays -= 1
        else:
            steps = SegmentCache(loop, segments.engine, segments.planner)
            repeated, guards = LoopSegment(steps, specs), _guards(graph)
            segment = Segment(next(_numbers), repeated, guards, inputs, (), freed, final=False)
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
        part, sources = extract(outputs, self._numbers, graph.sizes)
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
        engine, (*_, placement, has_files) = self._segments.engine, state.signature
        if state.will_run and placement is not Placement.REPEATED:
            engine.expect(part)
        compiled = self._segments.planner(engine, part, placement, has_files)
        guards = _guards(part)  # Passes have added theirs by now.
        segment = Segment(next(_numbers), compiled, guards, inputs, wanted, freed, final, unknown)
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


def _guards(graph: Graph) -> Evaluator | None:
    return Evaluator(graph.sizes) if graph.sizes and graph.has_symbols else None
