"""Recurrent layers: RNN, GRU and LSTM.

An importer describes one direction of a layer as a cell, multiplies the inputs of all steps by
their weights in one product, and calls `recur` with both.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from tilert.forking import cached_property
from tilert.graph.core import Value, constant_like, elementwise
from tilert.lowering import compose
from tilert.lowering.functions import plus, where
from tilert.lowering.indexing import positions
from tilert.lowering.stepping import scan

Activation: TypeAlias = Callable[[Value], Value]
State: TypeAlias = list[Value]
"""The hidden state, then an LSTM's cell state. Each has a row for each sequence of the batch."""

LAYER_NORM_EPSILON = 1e-8
"""LiteRT adds this to the variance when it normalises an LSTM's gate."""


@dataclass(frozen=True)
class RnnCell:
    """A plain RNN's cell, which the others extend. Gates lie side by side on the last axis."""

    recurrence: Value
    """These weights multiply the hidden state. They are (hidden size, gates * units)."""
    bias: Value | None
    """This is added to the product of the hidden state and `recurrence`."""
    activations: Sequence[Activation]
    """The gates use the first, a candidate state the second, and an LSTM's output the third."""

    def step(self, projected: Value, state: State) -> State:
        """Returns the next state, given one step's projected input."""
        return [self.activations[0](self._gate_inputs(projected, state[0]))]

    def _gate_inputs(self, projected: Value, hidden: Value) -> Value:
        return plus(compose.matmul(hidden, self.recurrence), self.bias) + projected


@dataclass(frozen=True)
class GruCell(RnnCell):
    """A GRU's cell. Its columns are the update gate, the reset gate and the candidate state."""

    bias: Value
    linear_before_reset: bool = False
    """Whether the reset gate scales the hidden state after its product, rather than before."""

    def step(self, projected: Value, state: State) -> State:
        (to_gates, to_candidate), (gate_bias, candidate_bias) = self._parameters
        (hidden,), (gates, candidate) = state, self._gates_and_candidate(projected)
        gates = self.activations[0](compose.matmul(hidden, to_gates) + gate_bias + gates)
        update, reset = compose.split_evenly(gates, 2, -1)
        if self.linear_before_reset:
            recalled = (compose.matmul(hidden, to_candidate) + candidate_bias) * reset
        else:
            recalled = compose.matmul(reset * hidden, to_candidate) + candidate_bias
        return [(1 - update) * self.activations[1](recalled + candidate) + update * hidden]

    @cached_property
    def _parameters(self) -> list[list[Value]]:
        return [self._gates_and_candidate(x) for x in (self.recurrence, self.bias)]

    def _gates_and_candidate(self, x: Value) -> list[Value]:
        return compose.split(x, [-1, self.recurrence.shape[0]], -1)


@dataclass(frozen=True)
class LstmCell(RnnCell):
    """An LSTM's cell. The mappings hold a vector for each gate that has one, by the gate's name."""

    gates: Sequence[str]
    """The order of the columns of "input", "forget", "candidate" and "output". If "input" or
    "forget" is missing, that gate is one minus the other. Columns with other names are ignored."""
    peepholes: Mapping[str, Value | None]
    """A gate that has these weights adds their product with the cell state to its input."""
    norm_gains: Mapping[str, Value | None] = field(default_factory=dict)
    """A gate that has a gain is layer-normalised, and then multiplied by it."""
    gate_biases: Mapping[str, Value] = field(default_factory=dict)
    """These are added last, after any normalisation."""
    cell_clip: float = 0
    """If this is positive, the cell state is clipped to this magnitude."""
    project: Activation = lambda output: output
    """Maps the cell's output to the hidden state, which a projection makes smaller."""

    def step(self, projected: Value, state: State) -> State:
        hidden, cell = state
        pieces = compose.split_evenly(self._gate_inputs(projected, hidden), len(self.gates), -1)
        totals = dict(zip(self.gates, pieces, strict=True))

        def gate(name: str, cell: Value) -> Value:
            total = totals[name]
            if (peephole := self.peepholes.get(name)) is not None:
                total = total + cell * peephole
            if (gain := self.norm_gains.get(name)) is not None:
                total = _standardised(total) * gain
            return self.activations[name == "candidate"](plus(total, self.gate_biases.get(name)))

        admitted = gate("input", cell) if "input" in totals else None
        kept = gate("forget", cell) if admitted is None or "forget" in totals else 1 - admitted
        admitted = 1 - kept if admitted is None else admitted
        cell = bounded(kept * cell + admitted * gate("candidate", cell), self.cell_clip)
        return [self.project(gate("output", cell) * self.activations[2](cell)), cell]


def bounded(x: Value, bound: float) -> Value:
    """Clips `x` to a magnitude of `bound`, if that is positive."""
    return compose.clip(x, -bound, bound) if bound > 0 else x


def recur(
    cell: RnnCell,
    projected: Value,
    state: State,
    *,
    time_axis: int = 0,
    backward: bool = False,
    lengths: Value | None = None,
) -> list[Value]:
    """Returns the hidden states of all steps, stacked along `time_axis`, then the final state.

    `projected` is the input times its weights: (time, batch, gates * units), or batch first.
    `lengths` is a column with the steps of each sequence. Past its end, a sequence keeps its state
    and outputs 0. One without any step ends in a state of zeros, as in ONNX Runtime.
    """
    flip = {0: slice(None, None, -1 if backward else 1)}
    sequences = [compose.move_axis(projected, time_axis, 0)]
    if lengths is not None:
        sequences.append(lengths > positions(lengths.graph, sequences[0].shape, 0))

    def step(state: State, rows: list[Value]) -> State:
        projected, *running = rows
        stepped = zip(cell.step(projected, state), state, strict=True)
        return [where(running[0], new, old) if running else new for new, old in stepped]

    states = scan(step, state, [compose.sliced(x, flip) for x in sequences])
    outputs = compose.sliced(states[0], flip)
    if outputs.shape[0]:
        final = [compose.squeeze(compose.sliced(x, {0: slice(-1, None)}), [0]) for x in states]
    else:
        final = [compose.zeros(part, part.shape) for part in state]
    if lengths is not None:
        outputs, final = where(sequences[1], outputs, 0), [where(lengths > 0, x, 0) for x in final]
    return [compose.move_axis(outputs, 0, time_axis), *final]


def _standardised(x: Value) -> Value:
    """Gives each row a mean of 0 and a variance of 1. A cell takes its means by products."""
    averaging = constant_like(x, np.full((x.shape[-1], 1), 1 / max(x.shape[-1], 1)))
    centred = x - compose.matmul(x, averaging)
    variance = compose.matmul(centred * centred, averaging)
    return centred / elementwise("sqrt", variance + LAYER_NORM_EPSILON)
