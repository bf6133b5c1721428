"""RNN, GRU and LSTM, unrolled in time. The inputs of all steps are projected at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from tilert.dtypes import INT64
from tilert.formats.onnx.registry import Context, imports
from tilert.graph.core import Value, constant_like, elementwise
from tilert.lowering import activations, compose
from tilert.lowering.functions import where, widened
from tilert.ops.base import common_type, require
from tilert.region import Shape

Activation: TypeAlias = Callable[[Value], Value]
State: TypeAlias = list[Value]
"""The hidden state, then an LSTM's cell state. Each is (batch, hidden size)."""
Step: TypeAlias = Callable[[Value, State], State]
"""From one step's projected input and the state before it, to the state after it."""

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


@dataclass(frozen=True)
class Pass:
    """The parameters of one direction. Their last axes hold the gates side by side."""

    recurrence: Value
    bias: Value
    """That of the recurrence. The input's own is part of its projection."""
    peepholes: Value | None
    activations: list[Activation]
    clip: float | None

    def activate(self, which: int, x: Value) -> Value:
        limited = x if self.clip is None else compose.clip(x, -self.clip, self.clip)
        return self.activations[which](limited)


def _rnn(way: Pass) -> Step:
    def step(projected: Value, state: State) -> State:
        return [way.activate(0, compose.matmul(state[0], way.recurrence) + way.bias + projected)]

    return step


def _gru(way: Pass, *, linear_before_reset: int) -> Step:
    sizes = [-1, way.recurrence.shape[0]]
    to_gates, to_candidate = compose.split(way.recurrence, sizes, -1)
    gate_bias, candidate_bias = compose.split(way.bias, sizes, -1)

    def step(projected: Value, state: State) -> State:
        (hidden,), (gates, candidate) = state, compose.split(projected, sizes, -1)
        gates = way.activate(0, compose.matmul(hidden, to_gates) + gate_bias + gates)
        update, reset = compose.split_evenly(gates, 2, -1)
        if linear_before_reset:
            recalled = (compose.matmul(hidden, to_candidate) + candidate_bias) * reset
        else:
            recalled = compose.matmul(reset * hidden, to_candidate) + candidate_bias
        return [(1 - update) * way.activate(1, recalled + candidate) + update * hidden]

    return step


def _lstm(way: Pass, *, input_forget: int) -> Step:
    peepholes = [] if way.peepholes is None else compose.split_evenly(way.peepholes, 3, -1)
    admit, output, forget, candidate = range(4)

    def step(projected: Value, state: State) -> State:
        hidden, cell = state
        total = compose.matmul(hidden, way.recurrence) + way.bias + projected
        sums = compose.split_evenly(total, 4, -1)

        def gate(which: int, seen: Value) -> Value:
            return way.activate(
                0, sums[which] + seen * peepholes[which] if peepholes else sums[which]
            )

        admitted = gate(admit, cell)
        kept = 1 - admitted if input_forget else gate(forget, cell)
        cell = kept * cell + admitted * way.activate(1, sums[candidate])
        return [gate(output, cell) * way.activations[2](cell), cell]

    return step


@dataclass(frozen=True)
class Network:
    """The inputs that the three kinds share, and the walk over the sequence."""

    x: Value
    weights: Value
    recurrence: Value
    bias: Value | None
    lengths: Value | None
    direction: str
    layout: int
    hidden_size: int | None
    clip: float | None

    def run(
        self,
        cell: Callable[[Pass], Step],
        gates: int,
        functions: list[list[Activation]],
        initial: Sequence[Value | None],
        peepholes: Value | None = None,
    ) -> list[Value]:
        """The hidden state at every step, then each final state."""
        require(self.layout in (0, 1), f"its layout must be 0 or 1, not {self.layout}")
        require(self.x.rank == self.recurrence.rank == 3, "X and R need three axes")
        x = widened(self._time_first(self.x))
        (_, batch, features), size = x.shape, self.recurrence.shape[-1]
        require(self.hidden_size in (None, size), f"R does not have hidden size {self.hidden_size}")
        states = [None if state is None else self._time_first(state) for state in initial]
        parameters = zip(
            BACKWARD[self.direction],
            self._parts("W", self.weights, (gates * size, features)),
            self._parts("R", self.recurrence, (gates * size, size)),
            self._parts("B", self.bias, (2 * gates * size,)),
            self._parts("P", peepholes, (3 * size,)),
            functions,
            *(self._parts("a state", state, (batch, size)) for state in states),
            strict=True,
        )
        results = []
        for backward, w, r, bias, p, chosen, *state in parameters:
            input_bias, bias = compose.split_evenly(bias, 2, 0)
            way = Pass(
                compose.transpose(r), bias, None if peepholes is None else p, chosen, self.clip
            )
            projected = compose.matmul(x, compose.transpose(w)) + input_bias
            results.append(self._walk(cell(way), projected, state, backward=backward))
        y, *final = (compose.stack(parts, -3) for parts in zip(*results, strict=True))
        y = compose.move_axis(y, 2, 0) if self.layout else y
        return [compose.cast(item, self.x.dtype) for item in (y, *map(self._time_first, final))]

    def _walk(self, step: Step, projected: Value, state: State, *, backward: bool) -> list[Value]:
        """Past the end of a sequence, its state stands still and its output is 0.

        A sequence without any step ends in a state of zeros, as in ONNX Runtime.
        """
        count, batch = projected.shape[:2]
        lengths, outputs = self._uneven_lengths(count, batch), {}
        moments = list(enumerate(compose.unstack(projected, 0)))
        for time, moment in moments[:: -1 if backward else 1]:
            stepped = step(moment, state)
            if lengths is None:
                state, outputs[time] = stepped, stepped[0]
            else:
                running = lengths > time
                state = [where(running, new, old) for new, old in zip(stepped, state, strict=True)]
                outputs[time] = where(running, stepped[0], 0)
        if not count:
            zeros = [compose.expand(constant_like(part, 0), part.shape) for part in state]
            return [compose.expand(zeros[0], (0, *zeros[0].shape)), *zeros]
        if lengths is not None:
            state = [where(lengths > 0, part, 0) for part in state]
        return [compose.stack([outputs[time] for time in range(count)], 0), *state]

    def _uneven_lengths(self, count: int, batch: int) -> Value | None:
        """As a column, unless every sequence is known to have `count` steps."""
        if self.lengths is None:
            return None
        common_type("i", self.lengths.spec)
        require(self.lengths.shape == (batch,), f"sequence_lens must have shape ({batch},)")
        if self.lengths.constant and (self.lengths.constant.array() == count).all():
            return None
        return compose.unsqueeze(compose.cast(self.lengths, INT64), [1])

    def _time_first(self, value: Value) -> Value:
        """Swaps the first two axes under the batch-first layout; so also its own inverse."""
        return compose.move_axis(value, 1, 0) if self.layout else value

    def _parts(self, name: str, value: Value | None, shape: Shape) -> list[Value]:
        """For each direction, a tensor of `shape`: zeros, if the input is left out."""
        count = len(BACKWARD[self.direction])
        if value is None:
            return [compose.expand(widened(self.x.graph.constant(0, self.x.dtype)), shape)] * count
        common_type("f", self.x.spec, value.spec)
        require(value.shape == (count, *shape), f"{name} must hold {count} of shape {shape}")
        return list(map(widened, compose.unstack(value, 0)))


def _activations(
    names: Sequence[str],
    defaults: list[str],
    alphas: Sequence[float],
    betas: Sequence[float],
    direction: str,
) -> list[list[Activation]]:
    """For each direction. Those that take an alpha or a beta use up the lists in turn."""
    require(direction in BACKWARD, f'its direction cannot be "{direction}"')
    each, count = len(defaults), len(BACKWARD[direction])
    names = names or defaults * count
    # The standard's default for RNN names two even for one direction, and files spell it out.
    fits = len(names) == each * count or (each, len(names)) == (1, 2)
    require(fits, f"it needs {each * count} activations, not {len(names)}")
    supplies = iter(alphas), iter(betas)

    def bound(name: str) -> Activation:
        require(name.lower() in ACTIVATIONS, f'"{name}" is not an activation')
        function, usual = ACTIVATIONS[name.lower()]
        arguments = [next(supply, value) for supply, value in zip(supplies, usual, strict=False)]
        return lambda x: function(x, *arguments)

    return [list(map(bound, names[index * each :][:each])) for index in range(count)]


@imports("RNN")
def rnn(
    _: Context,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Value]:
    functions = _activations(activations, ["tanh"], activation_alpha, activation_beta, direction)
    network = Network(x, w, r, bias, lengths, direction, layout, hidden_size, clip)
    return network.run(_rnn, 1, functions, [hidden])


@imports("GRU")
def gru(
    _: Context,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    *,
    linear_before_reset: int = 0,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Value]:
    defaults = ["sigmoid", "tanh"]
    functions = _activations(activations, defaults, activation_alpha, activation_beta, direction)
    network = Network(x, w, r, bias, lengths, direction, layout, hidden_size, clip)
    cell = partial(_gru, linear_before_reset=linear_before_reset)
    return network.run(cell, 3, functions, [hidden])


@imports("LSTM")
def lstm(
    _: Context,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    cell: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int = 0,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Value]:
    defaults = ["sigmoid", "tanh", "tanh"]
    functions = _activations(activations, defaults, activation_alpha, activation_beta, direction)
    network = Network(x, w, r, bias, lengths, direction, layout, hidden_size, clip)
    step = partial(_lstm, input_forget=input_forget)
    return network.run(step, 4, functions, [hidden, cell], peepholes)
