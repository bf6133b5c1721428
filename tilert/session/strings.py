"""Runs a segment that has strings, by wrapping it as a Model of numbers.

Strings are encoded on the way in and decoded on the way out, both in the calling thread.
`string_lowering.py` defines the encoding, and rewrites the operators to work on it.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilert.graph.core import Graph
from tilert.graph.free_sizes import fix_sizes
from tilert.kernels.strings import is_binary
from tilert.model.arguments import loaded
from tilert.ops.base import TensorSpec
from tilert.region import Array
from tilert.runtime.ports import Input
from tilert.scheduler.plan import Plan
from tilert.session.engine import Engine
from tilert.session.files import FilePlans
from tilert.session.plans import GraphPlans, Placement
from tilert.session.segments import Execute, Planned, RunSignature, SegmentCache
from tilert.session.string_lowering import StringFreeModel, holds_text


def plan_segment(engine: Engine, graph: Graph, placement: Placement, has_files: bool) -> Planned:
    """Wraps a segment that has strings, and plans any other as it is."""
    if holds_text(graph):
        fix_sizes(graph)
        return StringSegment(engine, graph, placement)
    return (FilePlans if has_files else GraphPlans)(engine, graph, placement)


class StringSegment:
    """A segment with strings. Its model of numbers has segments and a cache of its own."""

    def __init__(self, engine: Engine, graph: Graph, placement: Placement) -> None:
        self._model, self._placement = StringFreeModel(graph), placement
        self._segments = SegmentCache(self._model, engine, plan_segment)

    def plan(self, values: Sequence[int]) -> Plan:
        """The first plan of the model of numbers, made for strings of a typical length."""
        first, sizes = self._segments.first(self._signature(self._model.typical_specs()))
        plan = first.compiled.plan(sizes)
        if not first.final:
            return replace(plan, complete=False)
        outputs = {name: x.spec for name, x in self._model.source.outputs.items()}
        return replace(plan, outputs=outputs)

    def run(self, given: list[Input], execute: Execute) -> list[Array]:
        """Encodes the inputs, runs the model of numbers with `execute`, and decodes its outputs."""
        sources = zip(given, self._model.source.inputs.values(), strict=True)
        inputs = [loaded(value, source.dtype) for value, source in sources]
        arrays = self._model.encode(inputs)
        signature = self._signature([TensorSpec(array.shape, array.dtype) for array in arrays])
        outputs = self._segments.run(signature, arrays, execute)
        return self._model.decode(arrays, outputs, binary=any(map(is_binary, inputs)))

    def _signature(self, specs: list[TensorSpec]) -> RunSignature:
        return RunSignature(tuple(specs), tuple(self._model.tensor_names()), self._placement)
