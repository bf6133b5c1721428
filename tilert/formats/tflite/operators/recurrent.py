"""Recurrent layers. Every run starts from the state that the file stores."""

from collections.abc import Sequence
from functools import partial

from tilert.errors import UnsupportedError
from tilert.formats.tflite.operators.elementwise import activate
from tilert.formats.tflite.registry import OpContext, imports
from tilert.graph.core import Value, elementwise
from tilert.lowering import compose
from tilert.lowering.functions import plus
from tilert.lowering.recurrent import LstmCell, RnnCell, bounded, recur
from tilert.ops.base import require

GATES = ("input", "forget", "candidate", "output")
"""The order in which an LSTM lists the parameters of its gates."""


@imports("UNIDIRECTIONAL_SEQUENCE_RNN")
def sequence_rnn(
    _: OpContext,
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value,
    hidden: Value,
    *,
    time_major: bool = False,
    activation: str | None = None,
) -> Value:
    cell = RnnCell(_transposed(recurrence), None, [partial(activate, activation=activation)])
    return _run(cell, x, weights, bias, [hidden], time_major)


@imports("UNIDIRECTIONAL_SEQUENCE_LSTM")
def sequence_lstm(
    context: OpContext,
    x: Value,
    *parameters: Value | None,
    activation: str | None = None,
    cell_clip: float = 0,
    projection_clip: float = 0,
    time_major: bool = False,
) -> Value:
    """Its parameters are, for each gate: 4 weights, 4 recurrent weights, 3 peepholes and 4 biases;
    then a projection and its bias, the two states, and perhaps 4 gains of layer normalisation.

    Without weights for the input gate, that gate is one minus the forget gate.
    """
    require(len(parameters) in (19, 23), "it needs 20 or 24 inputs")
    first = 0 if parameters[0] is not None else 1
    gates = GATES[first:]
    weights, recurrence, biases = (_given(parameters[n + first : n + 4]) for n in (0, 4, 11))
    peepholes = dict(zip(("input", "forget", "output"), parameters[8:11], strict=True))
    (projection, projection_bias), state = parameters[15:17], _given(parameters[17:19])
    gains = dict(zip(GATES, parameters[19:], strict=False))
    if any(gain is not None for gain in gains.values()) and context.output_type != x.dtype:
        raise UnsupportedError("tilert has no integer LSTM with layer normalisation")

    def project(y: Value) -> Value:
        if projection is None:
            return y
        y = plus(compose.matmul(y, _transposed(projection)), projection_bias)
        return bounded(y, projection_clip)

    squash = partial(activate, activation=activation)
    functions = partial(elementwise, "logistic"), squash, squash
    stacked = _transposed(compose.concat(recurrence, 0))
    by_gate = dict(zip(gates, biases, strict=True))
    cell = LstmCell(stacked, None, functions, gates, peepholes, gains, by_gate, cell_clip, project)
    return _run(cell, x, compose.concat(weights, 0), None, state, time_major)


def _given(values: Sequence[Value | None]) -> list[Value]:
    require(None not in values, "it lacks weights, a bias or a state")
    return [value for value in values if value is not None]


def _transposed(weights: Value) -> Value:
    require(weights.rank == 2, "its weights must be matrices")
    return compose.transpose(weights)


def _run(
    cell: RnnCell,
    x: Value,
    weights: Value,
    bias: Value | None,
    saved: list[Value],
    time_major: bool,
) -> Value:
    """Returns the hidden state at every step. A state saved for one sequence starts them all."""
    has_axes = x.rank == 3 and all(part.rank for part in saved)
    require(has_axes, "its input needs axes for batch, time and features")
    time_axis = 0 if time_major else 1
    rows = (compose.reshape(part, (-1, part.shape[-1])) for part in saved)
    state = [compose.expand(part, (x.shape[1 - time_axis], part.shape[1])) for part in rows]
    projected = plus(compose.matmul(x, _transposed(weights)), bias)
    return recur(cell, projected, state, time_axis=time_axis)[0]
