"""Recurrent layers, unrolled over time. Every run starts from the state that the file stores."""

from collections.abc import Callable, Sequence

from tilert.errors import ModelError, UnsupportedError
from tilert.formats import limits
from tilert.formats.tflite.operators.elementwise import activate
from tilert.formats.tflite.registry import OpContext, imports
from tilert.graph.core import Value, elementwise
from tilert.lowering import compose, norms
from tilert.ops.base import require

NORM_EPSILON = 1e-8

GATES = INPUT, FORGET, CELL, OUTPUT = range(4)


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
    def step(drive: Value) -> Value:
        nonlocal hidden
        hidden = activate(drive + _project(hidden, recurrence), activation)
        return hidden

    hidden = _state(hidden, x, time_major)
    return _unroll(step, _project(x, weights) + bias, time_major)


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
    gates = GATES if parameters[INPUT] is not None else GATES[FORGET:]
    weights, recurrence, biases = (_given(parameters[n : n + 4], gates) for n in (0, 4, 11))
    peepholes = dict(zip((INPUT, FORGET, OUTPUT), parameters[8:11], strict=True))
    projection, projection_bias = parameters[15:17]
    hidden, cell = (_state(state, x, time_major) for state in _given(parameters, (17, 18)).values())
    gains = dict(zip(GATES, parameters[19:], strict=False))
    if any(gain is not None for gain in gains.values()) and context.output_type != x.dtype:
        raise UnsupportedError("tilert has no integer LSTM with layer normalisation")
    stacked = compose.concat(list(recurrence.values()), 0)

    def step(drive: Value) -> Value:
        nonlocal hidden, cell
        pieces = compose.split_evenly(drive + _project(hidden, stacked), len(gates), -1)
        sums = dict(zip(gates, pieces, strict=True))

        def gate(index: int) -> Value:
            total = sums[index]
            if (peephole := peepholes.get(index)) is not None:
                total = total + cell * peephole
            if (gain := gains.get(index)) is not None:
                _, deviation, variance = norms.centred(total, [-1])
                total = deviation * norms.inverse_deviation(variance, NORM_EPSILON) * gain
            total = total + biases[index]
            return activate(total, activation) if index == CELL else elementwise("logistic", total)

        kept = gate(FORGET)
        admitted = gate(INPUT) if INPUT in gates else 1 - kept
        cell = _bounded(cell * kept + gate(CELL) * admitted, cell_clip)
        hidden = gate(OUTPUT) * activate(cell, activation)
        if projection is not None:
            hidden = _project(hidden, projection)
            hidden = hidden if projection_bias is None else hidden + projection_bias
            hidden = _bounded(hidden, projection_clip)
        return hidden

    return _unroll(step, _project(x, compose.concat(list(weights.values()), 0)), time_major)


def _given(values: Sequence[Value | None], wanted: Sequence[int]) -> dict[int, Value]:
    found = {index: value for index in wanted if (value := values[index]) is not None}
    if len(found) < len(wanted):
        raise ModelError("it lacks weights, a bias or a state")
    return found


def _state(state: Value, x: Value, time_major: bool) -> Value:
    """With a row for each sequence. A state that was saved for one starts all of them."""
    require(x.rank == 3 and state.rank > 0, "its input needs axes for batch, time and features")
    rows = compose.reshape(state, (-1, state.shape[-1]))
    return compose.expand(rows, (x.shape[1 if time_major else 0], rows.shape[1]))


def _project(x: Value, weights: Value) -> Value:
    require(weights.rank == 2, "its weights must be matrices")
    return compose.matmul(x, compose.transpose(weights))


def _bounded(x: Value, bound: float) -> Value:
    return compose.clip(x, -bound, bound) if bound > 0 else x


def _unroll(step: Callable[[Value], Value], drives: Value, time_major: bool) -> Value:
    """`drives` is the input's share of every step, which one large product has computed."""
    axis = 0 if time_major else 1
    limits.check(drives.shape[axis], limits.ITERATIONS, "steps in a recurrent layer")
    if drives.shape[axis] == 0:
        blank = compose.reduce(drives, "sum", [axis], keep=False)
        return compose.sliced(compose.unsqueeze(step(blank), [axis]), {axis: slice(0)})
    return compose.stack([step(drive) for drive in compose.unstack(drives, axis)], axis)
