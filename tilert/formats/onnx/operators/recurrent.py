"""RNN, GRU and LSTM: their attributes and layouts. `lowering.recurrent` does the arithmetic."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from tilert.dtypes import INT64, working_type
from tilert.formats.importer import forwards
from tilert.formats.onnx.registry import Context, imports
from tilert.graph.core import Value, elementwise
from tilert.lowering import activations, compose
from tilert.lowering.functions import widened
from tilert.lowering.recurrent import Activation, GruCell, LstmCell, RnnCell, recur
from tilert.ops.base import common_type, require
from tilert.region import Shape

ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (partial(elementwise, "relu"), ()),
    "tanh": (partial(elementwise, "tanh"), ()),
    "sigmoid": (partial(elementwise, "logistic"), ()),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1, 0)),
    "leakyrelu": (activations.leaky_relu, (0.01,)),
    "thresholdedrelu": (activations.thresholded_relu, (1,)),
    "scaledtanh": (lambda x, alpha, beta: elementwise("tanh", x * beta) * alpha, (1, 1)),
    "hardsigmoid": (activations.hard_sigmoid, (0.2, 0.5)),
    "elu": (activations.elu, (1,)),
    "softsign": (activations.softsign, ()),
    "softplus": (activations.softplus, ()),
}
"""Each with the defaults of the alpha and the beta that it takes."""

BACKWARD = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
"""For each pass over the sequence, whether it starts at the end."""

PEEPHOLES = ("input", "output", "forget")
"""The gates of an LSTM that see the cell state, in the order of its input P."""


def _layer(
    make_cell: Callable[..., RnnCell],
    gates: int,
    default_activations: list[str],
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    cell: Value | None = None,
    peepholes: Value | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Value]:
    """Returns the hidden state at every step, then each final state.

    The inputs from `x` on are the node's. Only an LSTM, which has four `gates`, has the last two.
    """
    require(direction in BACKWARD, f'its direction cannot be "{direction}"')
    count = len(BACKWARD[direction])
    supplies = iter(activation_alpha), iter(activation_beta)
    functions = [
        [_activation(name, supplies, clip if n < 2 else None) for n, name in enumerate(names)]
        for names in _activation_names(activations, default_activations, count)
    ]
    require(layout in (0, 1), f"its layout must be 0 or 1, not {layout}")
    require(x.rank == r.rank == 3, "X and R need three axes")

    def time_first(value: Value) -> Value:
        """Swaps the first two axes under the batch-first layout; so also its own inverse."""
        return compose.move_axis(value, 1, 0) if layout else value

    def by_direction(name: str, value: Value | None, shape: Shape) -> list[Value]:
        """For each direction, a tensor of `shape`: zeros, if the input is left out."""
        if value is None:
            return [compose.full(x.graph, shape, 0, working_type(x.dtype))] * count
        common_type("f", x.spec, value.spec)
        require(value.shape == (count, *shape), f"{name} must hold {count} of shape {shape}")
        return list(map(widened, compose.unstack(value, 0)))

    sequences = widened(time_first(x))
    (steps, batch, features), size = sequences.shape, r.shape[-1]
    require(hidden_size in (None, size), f"R does not have hidden size {hidden_size}")
    given = [hidden, cell] if gates == 4 else [hidden]
    initial = [None if state is None else time_first(state) for state in given]
    passes = zip(
        BACKWARD[direction],
        by_direction("W", w, (gates * size, features)),
        by_direction("R", r, (gates * size, size)),
        by_direction("B", bias, (2 * gates * size,)),
        by_direction("P", peepholes, (3 * size,)),
        functions,
        *(by_direction("a state", state, (batch, size)) for state in initial),
        strict=True,
    )
    lengths, results = _uneven_lengths(lengths, steps, batch), []
    for backward, weights, recurrence, biases, seen, chosen, *state in passes:
        input_bias, recurrent_bias = compose.split_evenly(biases, 2, 0)
        rest = [] if peepholes is None else compose.split_evenly(seen, 3, -1)
        made = make_cell(compose.transpose(recurrence), recurrent_bias, chosen, *rest)
        projected = compose.matmul(sequences, compose.transpose(weights)) + input_bias
        results.append(recur(made, projected, state, backward=backward, lengths=lengths))
    y, *final = (compose.stack(parts, -3) for parts in zip(*results, strict=True))
    y = compose.move_axis(y, 2, 0) if layout else y
    return [compose.cast(item, x.dtype) for item in (y, *map(time_first, final))]


def _uneven_lengths(lengths: Value | None, steps: int, batch: int) -> Value | None:
    """Returns `lengths` as a column, or None if every sequence is known to have all `steps`."""
    if lengths is None:
        return None
    common_type("i", lengths.spec)
    require(lengths.shape == (batch,), f"sequence_lens must have shape ({batch},)")
    if lengths.constant and (lengths.constant.array() == steps).all():
        return None
    return compose.unsqueeze(compose.cast(lengths, INT64), [1])


def _activation_names(names: Sequence[str], defaults: list[str], count: int) -> list[Sequence[str]]:
    """Divides the names among `count` directions."""
    each, names = len(defaults), names or defaults * count
    # The standard's default for RNN names two even for one direction, and files spell it out.
    fits = len(names) == each * count or (each, len(names)) == (1, 2)
    require(fits, f"it needs {each * count} activations, not {len(names)}")
    return [names[index * each :][:each] for index in range(count)]


def _activation(name: str, supplies: Sequence[Iterator[float]], clip: float | None) -> Activation:
    """If the function takes an alpha or a beta, it uses up the next of each in `supplies`.

    `clip` bounds its argument. ONNX Runtime does not apply that to an LSTM's third function.
    """
    require(name.lower() in ACTIVATIONS, f'"{name}" is not an activation')
    function, usual = ACTIVATIONS[name.lower()]
    arguments = [next(supply, value) for supply, value in zip(supplies, usual, strict=False)]
    return lambda x: function(x if clip is None else compose.clip(x, -clip, clip), *arguments)


@imports("RNN")
@forwards(_layer)
def rnn(_: Context, *inputs: Any, **settings: Any) -> list[Value]:
    return _layer(RnnCell, 1, ["tanh"], *inputs, **settings)


@imports("GRU")
@forwards(_layer)
def gru(_: Context, *inputs: Any, linear_before_reset: int = 0, **settings: Any) -> list[Value]:
    make_cell = partial(GruCell, linear_before_reset=bool(linear_before_reset))
    return _layer(make_cell, 3, ["sigmoid", "tanh"], *inputs, **settings)


@imports("LSTM")
@forwards(_layer)
def lstm(_: Context, *inputs: Any, input_forget: int = 0, **settings: Any) -> list[Value]:
    gates = "input", "output", "unused" if input_forget else "forget", "candidate"

    def make_cell(r: Value, bias: Value, functions: list[Activation], *seen: Value) -> LstmCell:
        return LstmCell(r, bias, functions, gates, dict(zip(PEEPHOLES, seen, strict=False)))

    return _layer(make_cell, 4, ["sigmoid", "tanh", "tanh"], *inputs, **settings)
