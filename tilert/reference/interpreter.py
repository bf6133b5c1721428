"""Evaluates a graph by the operators' definitions, a whole tensor at a time."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

import tilert.reference.definitions  # noqa: F401
from tilert.dtypes import FLOAT32, FLOAT64, is_half, kind
from tilert.graph.core import Graph, Value, ancestors
from tilert.graph.loops import Loop
from tilert.graph.patterns import function_of, only_moves
from tilert.graph.subgraphs import refuse_stand_ins, stand_ins, worth_keeping
from tilert.kernels.strings import spelled
from tilert.ops.base import Op, TensorSpec
from tilert.reference.define import define
from tilert.region import Array


def apply(op: Op, *inputs: Array) -> Array:
    """Computes one operator by its definition, and rounds the result to its declared type."""
    return _compute(op, op.infer(*(TensorSpec(x.shape, x.dtype) for x in inputs)), inputs)


def _compute(op: Op, spec: TensorSpec, inputs: Sequence[Array]) -> Array:
    if spec.size == 0:
        return np.empty(*spec)
    if any(isinstance(cell, bytes) for x in inputs if kind(x.dtype) == "t" for cell in x.flat):
        # All strings become bytes, so that "a" equals b"a".
        inputs = tuple(spelled(x, binary=True) for x in inputs)
    with np.errstate(all="ignore"):
        wide = (x.astype(FLOAT64) if kind(x.dtype) == "f" else x for x in inputs)
        result = np.asarray(define(op, *wide), spec.dtype if kind(spec.dtype) == "t" else None)
        assert result.shape == spec.shape, f"{op} is defined with shape {result.shape}, not {spec}"
        if result.dtype != spec.dtype and kind(result.dtype) in "iu" and result.itemsize == 1:
            # ml_dtypes lacks some casts between its integers, so they go through int16.
            result = result.astype(np.int16)
        return result.astype(spec.dtype, copy=False)


def _held(value: Value, *, is_kept: bool) -> TensorSpec:
    """A 16-bit float stays float32 between nodes.

    Constants and explicit casts are rounded. So is a copy that is returned, such as a decoder's
    cache, whose readers see what the caller does.
    """
    is_returned_copy = is_kept and only_moves(value)
    is_rounded = value.constant is not None or function_of(value) == "convert" or is_returned_copy
    is_wide = is_half(value.dtype) and not is_rounded
    return value.spec._replace(dtype=FLOAT32) if is_wide else value.spec


class Interpreter:
    """Evaluates the values of one trace, and keeps those that a later request may need."""

    def __init__(self, inputs: Sequence[Array]) -> None:
        """`inputs` are in the order of the graph's."""
        self._inputs = inputs
        self.loop_results: dict[Value, Array] = {}
        self._known: dict[Value, Array] = {}

    def evaluate(self, graph: Graph, values: Sequence[Value]) -> list[Array]:
        """The arrays of `values`. Other tensors are freed after their last use."""
        known = self._known
        known.update(zip(graph.inputs.values(), self._inputs, strict=True))
        order = [x for x in ancestors(values, known, folded=False) if x not in known]
        refuse_stand_ins(stand_ins(order))
        kept = {*known, *values, *worth_keeping(graph, values, known)}
        uses = Counter(source for value in order for source in value.inputs)
        for value in order:
            if value.op:
                spec = _held(value, is_kept=value in kept)
                known[value] = _compute(value.op, spec, [known[x] for x in value.inputs])
            elif value.constant:
                known[value] = value.constant.array()
            for source in value.inputs:
                uses[source] -= 1
                if not uses[source] and source not in kept:
                    del known[source]
        # What outlasts a segment is stored in its declared type, as it is in a Session.
        with np.errstate(over="ignore"):
            known |= {x: known[x].astype(x.dtype, copy=False) for x in kept if is_half(x.dtype)}
        return [known[value] for value in values]

    def repeat(self, graph: Graph, loop: Loop, operands: Sequence[Value]) -> list[Value]:
        """Runs a loop. Its body is traced and interpreted anew at each step."""

        def step(inputs: list[Array]) -> list[Array]:
            inner, specs = Interpreter(inputs), [TensorSpec(x.shape, x.dtype) for x in inputs]
            body = loop.trace(specs, inner.evaluate, repeat=inner.repeat)
            return inner.evaluate(body, list(body.outputs.values()))

        arrays = loop.run(self.evaluate(graph, operands), step)
        results = {Value(graph, TensorSpec(x.shape, x.dtype)): x for x in arrays}
        self._known |= results
        self.loop_results |= results
        return list(results)
