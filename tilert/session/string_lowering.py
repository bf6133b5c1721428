"""Lowers strings to tensors of numbers, which are all that the scheduler and the workers know.

A tensor of strings becomes two int64 tensors of its shape, the starts and the lengths, which point
into a heap of bytes. So ["ab", "", "cde"] is the starts [0, 2, 2] and the lengths [2, 0, 3] in the
heap b"abcde". An operator that copies cells copies starts and lengths, and no bytes. A join makes a
new heap, whose size the trace has to read. That is why a lowered graph is a Model, with segments of
its own. `strings.py` runs it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from math import ceil, inf, log
from typing import Self, TypeAlias

import numpy as np

from tilert.dtypes import FLOAT64, INT64, TEXT, UINT8
from tilert.errors import UnsupportedError
from tilert.graph.constant import Constant, held
from tilert.graph.core import Graph, Value, ancestors, elementwise, show_nodes
from tilert.graph.patterns import function_of
from tilert.kernels import strings
from tilert.lowering import compose
from tilert.model.base import Model, Options, Port
from tilert.ops.base import Op, TensorSpec
from tilert.ops.dummy import Dummy
from tilert.ops.elementwise import Elementwise
from tilert.ops.indexing import Scatter
from tilert.ops.movers import Mover
from tilert.ops.resampling import Resample
from tilert.ops.rows import Cumulative
from tilert.ops.text import TYPICAL_LENGTH, LineUp, ReduceJoin, SameBytes
from tilert.region import Array

GROWTH = 1.125
"""A heap's size in bytes is rounded up to a power of this, so that one plan serves all texts of
about the same length."""
SLACK = 64
"""The bytes that are added to a heap's size before it is rounded up. Short texts then share a plan
too, and no rounding error leaves a heap too small."""

Heap: TypeAlias = tuple[Value | None, ...]
"""Identifies a heap by its parts: the joins and constants whose bytes it holds, in order. The part
None stands for the bytes of all the inputs."""
INPUT_HEAP: Heap = (None,)


def holds_text(graph: Graph) -> bool:
    """Whether any value that the graph's outputs depend on is a tensor of strings."""
    return any(value.dtype == TEXT for value in ancestors(graph.outputs.values()))


class StringFreeModel(Model):
    """Wraps a graph with strings as a Model of numbers. `encode` and `decode` convert the data."""

    def __init__(self, source: Graph) -> None:
        self.source = source
        self.values = ancestors(source.outputs.values())
        self.heaps: dict[Value, Heap] = {}
        """The heap that each tensor of strings points into."""
        self.constants: dict[Value, list[Constant]] = {}
        """The starts, the lengths and the heap of each constant of strings."""
        for value in self.values:
            _check(value)
            if value.dtype == TEXT:
                self.heaps[value] = self._heap_of(value)
                if value.constant:
                    data = bytearray()
                    spans = strings.encode(value.constant.array(), data)
                    self.constants[value] = [*map(held, (*spans, np.frombuffer(data, UINT8)))]
        needed = (self.heaps[x] for x in source.outputs.values() if x.dtype == TEXT)
        self.made_heaps = [heap for heap in dict.fromkeys(needed) if heap != INPUT_HEAP]
        """The heaps that outputs point into, other than the inputs'. Each is one more output."""
        inputs = [*_ports(source.inputs), Port("heap", (None,), UINT8)]
        made = (Port(f"heap {n}", (None,), UINT8) for n in range(len(self.made_heaps)))
        super().__init__(inputs, [*_ports(source.outputs), *made], Options())

    def build(self, graph: Graph, inputs: Sequence[Value], names: Sequence[str]) -> list[Value]:
        outputs = dict(
            zip(self.tensor_names(), _StringLowering(self, graph, inputs).finish(), strict=True)
        )
        return [outputs[name] for name in names]

    def tensor_names(self) -> Sequence[str]:
        return [port.name for port in self.outputs]

    def with_options(self, options: Options) -> Self:
        return self

    def typical_specs(self) -> list[TensorSpec]:
        """The specs of the inputs if all strings had TYPICAL_LENGTH, for `Session.plan`."""
        count = sum(x.spec.size for x in self.source.inputs.values() if x.dtype == TEXT)
        heap = TensorSpec((_capacity(count * TYPICAL_LENGTH),), UINT8)
        return [port.fixed_spec() or heap for port in self.inputs]

    def encode(self, arrays: Sequence[Array]) -> list[Array]:
        """This model's inputs, made from those of the source graph. The last one is the heap."""
        heap, encoded = bytearray(), list[Array]()
        for array in arrays:
            encoded += strings.encode(array, heap) if array.dtype == TEXT else [array]
        heap += bytes(_capacity(len(heap)) - len(heap))
        return [*encoded, np.frombuffer(heap, UINT8)]

    def decode(self, inputs: list[Array], outputs: list[Array], *, binary: bool) -> list[Array]:
        """The source graph's outputs, made from this model's inputs and outputs."""
        made = outputs[len(outputs) - len(self.made_heaps) :]
        heaps = {INPUT_HEAP: inputs[-1], **dict(zip(self.made_heaps, made, strict=True))}
        arrays = iter(outputs)
        return [
            strings.decode(next(arrays), next(arrays), heaps[self.heaps[x]], binary=binary)
            if x.dtype == TEXT
            else next(arrays)
            for x in self.source.outputs.values()
        ]

    def merged(self, values: Iterable[Value]) -> Heap:
        """The heap that holds the strings of all `values`."""
        return tuple(dict.fromkeys(part for x in values for part in self.heaps.get(x, ())))

    def _heap_of(self, value: Value) -> Heap:
        if value.constant or isinstance(value.op, ReduceJoin):
            return (value,)
        if isinstance(value.op, Dummy):
            return ()
        return self.merged(value.inputs) if value.op else INPUT_HEAP


class _StringLowering:
    """One trace of a StringFreeModel, which rebuilds the source graph's nodes on numbers.

    A tensor's lengths are lowered at once. Its starts and heap wait until they are needed, so that
    the sizes of many joins are read together, and end only one segment.
    """

    def __init__(self, model: StringFreeModel, graph: Graph, inputs: Sequence[Value]) -> None:
        self._model, self._graph = model, graph
        self._lowered: dict[Value, Value] = {}
        """For each value of the source graph, its copy, or its lengths if it holds strings."""
        self._starts: dict[Value, Value] = {}
        self._heaps: dict[Heap, Value] = {INPUT_HEAP: inputs[-1], (): graph.constant([], UINT8)}
        self._waiting: list[Value] = []
        """The tensors of strings that have lengths, but no starts yet."""
        given = iter(inputs)
        for value in model.source.inputs.values():
            if value.dtype == TEXT:
                self._starts[value] = next(given)
            self._lowered[value] = next(given)
        self._last_use: dict[Value, float] = {x: y.serial for y in model.values for x in y.inputs}
        self._last_use |= dict.fromkeys(model.source.outputs.values(), inf)

    def finish(self) -> list[Value]:
        """Lowers the whole graph, and returns the model's outputs in the order of its ports."""
        for value in self._model.values:
            if value not in self._lowered:
                self._graph.current = value.nodes
                self._lowered[value] = self._lower(value)
        self._lower_waiting(inf)
        tables = self._starts, self._lowered
        outputs = self._model.source.outputs.values()
        tensors = [table[x] for x in outputs for table in tables if x in table]
        return [*tensors, *map(self._heap, self._model.made_heaps)]

    def _lower(self, value: Value) -> Value:
        """Gives a value's entry in `_lowered`."""
        graph, op, inputs = self._graph, value.op, [self._lowered[x] for x in value.inputs]
        if value in self._model.constants:
            starts, lengths, heap = map(graph.constant, self._model.constants[value])
            self._starts[value], self._heaps[value,] = starts, heap
            return lengths
        if op is None:
            return graph.constant(value.constant)
        if value.dtype != TEXT:
            compares = function_of(value) == "equal" and value.inputs[0].dtype == TEXT
            return self._equal(value) if compares else graph.add(op, *inputs)
        self._waiting.append(value)
        if isinstance(op, ReduceJoin):
            gaps = max(op.count(inputs[0].shape) - 1, 0) * len(strings.to_bytes(op.separator))
            return _plus(compose.reduce(inputs[0], "sum", op.axes), gaps)
        return _on_integers(op, graph, inputs)

    def _equal(self, value: Value) -> Value:
        """Lowers a comparison of strings, which are equal if their lengths and their bytes are."""
        self._lower_waiting(value.serial)
        self._graph.current = value.nodes
        heap, (first, second) = self._model.merged(value.inputs), value.inputs
        as_long = elementwise("equal", self._lowered[first], self._lowered[second])
        lengths = elementwise("where", as_long, self._lowered[first], 0)
        starts = (self._starts_in(heap, x) for x in value.inputs)
        same = self._graph.add(SameBytes(), self._heap(heap), *starts, lengths)
        return elementwise("and", as_long, same)

    def _lower_waiting(self, now: float) -> None:
        """Reads the sizes of the waiting joins, and then lowers all waiting starts and heaps.

        The source values whose serial is `now` or more are still to come, so their inputs are kept
        across the read.
        """
        graph, waiting, self._waiting = self._graph, self._waiting, []
        joins = {x: x.op for x in waiting if isinstance(x.op, ReduceJoin)}
        live = {x for x, serial in self._last_use.items() if serial >= now}
        live |= {x for value in waiting for x in value.inputs if x.dtype != TEXT}
        kept = [table[x] for table in (self._lowered, self._starts) for x in table if x in live]
        with graph.holding({"tensors": kept, "heaps": self._heaps.values()}):
            powers = graph.read(*(self._power(x, op) for x, op in joins.items()))
        sizes = {x: ceil(GROWTH ** power.item()) for x, power in zip(joins, powers, strict=True)}
        for value in waiting:
            graph.current = value.nodes
            if value in joins:
                self._join(value, joins[value], sizes[value])
            elif isinstance(value.op, Dummy):
                self._starts[value] = self._lowered[value]
            elif value.op:
                heap = self._model.heaps[value]
                inputs = [self._starts_in(heap, x) for x in value.inputs]
                self._starts[value] = _on_integers(value.op, graph, inputs)

    def _power(self, value: Value, op: ReduceJoin) -> Value:
        """The exponent of GROWTH that gives a join's heap enough bytes."""
        self._graph.current = value.nodes
        total = compose.cast(compose.reduce(self._joined_bytes(value, op), "sum", None), FLOAT64)
        return elementwise("ceil", elementwise("log", total + SLACK) / log(GROWTH))

    def _joined_bytes(self, value: Value, op: ReduceJoin) -> Value:
        """The bytes that each result of a join takes in the heap, with a separator at its end."""
        last = len(strings.to_bytes(op.separator)) if op.count(value.inputs[0].shape) else 0
        return _plus(compose.reshape(self._lowered[value], [value.spec.size]), last)

    def _join(self, value: Value, op: ReduceJoin, size: int) -> None:
        """Lowers a join's starts and its new heap of `size` bytes."""
        graph, (x,), separator = self._graph, value.inputs, strings.to_bytes(op.separator)
        starts, lengths = (
            compose.reshape(compose.transpose(table[x], op.order(x.rank)), [x.spec.size])
            for table in (self._starts, self._lowered)
        )
        ends = graph.add(Cumulative(0, "sum"), _plus(lengths, len(separator)))
        heap = self._heap(self._model.heaps[x])
        self._heaps[value,] = graph.add(LineUp(size, separator), heap, starts, ends)
        places = graph.add(Cumulative(0, "sum", exclusive=True), self._joined_bytes(value, op))
        self._starts[value] = compose.reshape(places, value.shape)

    def _heap(self, heap: Heap) -> Value:
        """The tensor of a heap's bytes. One of several parts is concatenated on first use."""
        if heap not in self._heaps:
            self._heaps[heap] = compose.concat([self._heaps[part,] for part in heap], 0)
        return self._heaps[heap]

    def _starts_in(self, heap: Heap, x: Value) -> Value:
        """Where the strings of `x` start in `heap`, which includes the parts of their own heap.

        If `x` holds numbers, its lowered copy is returned instead.
        """
        if x.dtype != TEXT:
            return self._lowered[x]
        own, places = self._offsets(self._model.heaps[x]), self._offsets(heap)
        starts = moved = self._starts[x]
        shift = 0
        for part, offset in own.items():
            if (further := places[part] - offset) != shift:
                shift, later = further, starts + further
                moved = elementwise("where", starts < offset, moved, later) if offset else later
        return moved

    def _offsets(self, heap: Heap) -> dict[Value | None, int]:
        """The byte at which each part of a heap begins."""
        sizes = (self._heaps[part,].spec.size for part in heap)
        return dict(zip(heap, accumulate(sizes, initial=0), strict=False))


def _check(value: Value) -> None:
    """Raises UnsupportedError if a value's operator has strings that it cannot be lowered for."""
    op = value.op
    if op is None or all(x.dtype != TEXT for x in (value, *value.inputs)):
        return
    # On strings, Scatter can only replace and Resample can only copy.
    known = isinstance(op, Mover | Scatter | Resample | Dummy | ReduceJoin)
    if not known and function_of(value) not in ("where", "equal"):
        who = show_nodes(value.nodes)
        raise UnsupportedError(
            f"{who or type(op).__name__} cannot take or give strings: a Session only moves, joins "
            "and compares them. Do this step before or after the model."
        )


def _on_integers(op: Op, graph: Graph, inputs: list[Value]) -> Value:
    """Applies an operator that copies strings to their starts or their lengths instead."""
    if isinstance(op, Dummy):
        op = replace(op, spec=op.spec._replace(dtype=INT64))
    return elementwise("where", *inputs) if isinstance(op, Elementwise) else graph.add(op, *inputs)


def _plus(x: Value, number: int) -> Value:
    return x + number if number else x


def _capacity(size: int) -> int:
    """The bytes of the heap that is made for `size` bytes of text."""
    return ceil(GROWTH ** ceil(log(size + SLACK, GROWTH)))


def _ports(values: dict[str, Value]) -> list[Port]:
    """The ports that stand for these values: two for a tensor of strings, and one for any other."""
    return [
        Port(f"{name} {part}", x.shape, INT64 if x.dtype == TEXT else x.dtype)
        for name, x in values.items()
        for part in (("starts", "lengths") if x.dtype == TEXT else ("cells",))
    ]
