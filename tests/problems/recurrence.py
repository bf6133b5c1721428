from functools import partial

from hypothesis import strategies as st

from tests.problems import Problem, arrays, dtypes, problems_for
from tilert.graph.core import Graph, ancestors, elementwise
from tilert.lowering import compose
from tilert.lowering.recurrent import GruCell, LstmCell, RnnCell, recur
from tilert.ops.recurrence import Recurrence
from tilert.reference.interpreter import Interpreter

ACTIVATIONS = [partial(elementwise, name) for name in ("logistic", "tanh", "tanh")]
GATES = "input", "forget", "candidate", "output"


@problems_for(Recurrence)
def layers(draw):
    """The operator that a random layer is lowered to. Each kind and size is another kernel."""
    kinds = ("rnn", 1), ("rnn", 70), ("gru", 19), ("reset first", 3), ("lstm", 16), ("full", 5)
    (kind, units), dtype = draw(st.sampled_from(kinds)), draw(dtypes("float64"))
    steps, batch = draw(st.integers(1, 6)), draw(st.sampled_from([1, 2, 6, 35]))
    graph, gates = Graph(), {"rnn": 1, "gru": 3, "reset first": 3}.get(kind, 4)
    hidden = 2 if kind == "full" else units

    def noise(*shape, scale=1.0):
        return graph.constant(draw(arrays(shape, dtype)) * dtype.type(scale))

    given = noise(hidden, gates * units, scale=hidden**-0.5), noise(gates * units), ACTIVATIONS
    if kind == "full":
        peepholes, gains = ({name: noise(units) for name in GATES} for _ in range(2))
        project = partial(compose.matmul, b=noise(units, hidden))
        cell = LstmCell(*given, GATES, peepholes, gains, {}, 1.5, project)
    elif kind == "lstm":
        cell = LstmCell(*given, GATES, {})
    else:
        cell = RnnCell(*given) if kind == "rnn" else GruCell(*given, kind == "gru")
    state = [noise(batch, hidden), noise(batch, units)][: 1 + (gates == 4)]
    lengths = graph.constant(abs(draw(arrays((batch, 1), "int64")))) if kind == "gru" else None
    results = recur(cell, noise(steps, batch, gates * units), state, lengths=lengths)
    (value,) = (x for x in ancestors(results) if isinstance(x.op, Recurrence))
    return Problem(value.op, Interpreter([]).evaluate(graph, value.inputs))
