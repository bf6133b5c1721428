"""The builder's arithmetic follows NumPy, and its bookkeeping holds."""

import pickle

import numpy as np
import pytest

import tilert
from tests.matching import assert_matches
from tests.releases import needs
from tests.running import built, run_everywhere

FLOATS = np.random.default_rng(0).standard_normal((2, 3, 4)).astype("float32")
BYTES = np.random.default_rng(1).integers(1, 256, (2, 3, 4), dtype="uint8")
MATRIX = FLOATS[0].T.copy()

LIKE_NUMPY = {
    "arithmetic": (FLOATS, lambda _, x: (2 - x) * x / 3 + 1 / (x * x + 1) + -x),
    "array on the left": (FLOATS, lambda _, x: FLOATS[0, 0] - x),
    "less": (FLOATS, lambda _, x: x < 0.5),
    "greater": (FLOATS, lambda _, x: x > FLOATS[1]),
    "product": (FLOATS, lambda _, x: MATRIX @ (x @ MATRIX)),
    "integers over a number": (BYTES, lambda _, x: x / 2.5),
    "a number over integers": (BYTES, lambda _, x: 1000 / x),
    "integers over integers": (BYTES, lambda g, x: x / g.max(x)),
    "sqrt": (FLOATS, lambda g, x: g.sqrt(x * x)),
    "tanh": (FLOATS, lambda g, x: g.tanh(x)),
    "halves": (np.float32([0.5, 1.5, 2.5, -0.5]), lambda g, x: g.round(x)),
    "clip": (FLOATS, lambda g, x: g.clip(x, -0.5, 0.25)),
    "clip above": (FLOATS, lambda g, x: g.clip(x, None, 0.25)),
    "sum": (FLOATS, lambda g, x: g.sum(x, (0, -1), keepdims=True)),
    "sum of bytes": (BYTES, lambda g, x: g.sum(x)),
    "mean of bytes": (BYTES, lambda g, x: g.mean(x, 1)),
    "std": (FLOATS, lambda g, x: g.std(x, -1)),
    "std of bytes": (BYTES, lambda g, x: g.std(x)),
    "argmax": (FLOATS, lambda g, x: g.argmax(x, -2)),
    "argmax of all": (FLOATS, lambda g, x: g.argmax(x)),
    "argmax kept": (BYTES, lambda g, x: g.argmax(x, keepdims=True)),
    "reshape": (FLOATS, lambda g, x: g.reshape(x, (4, -1))),
    "transpose": (FLOATS, lambda g, x: g.transpose(g.transpose(x), (1, 0, -1))),
    "concat": (FLOATS, lambda g, x: g.concat([x, FLOATS[:, :1], x], 1)),
    "pad": (FLOATS, lambda g, x: g.pad(x, 1)),
    "pad with a value": (BYTES, lambda g, x: g.pad(x, (1, 2), constant_values=7)),
    **{
        f"pad by {mode}": (FLOATS, lambda g, x, m=mode: g.pad(x, ((0, 0), (1, 5), (2, 0)), m))
        for mode in ("edge", "reflect", "symmetric", "wrap")
    },
}


@pytest.mark.parametrize("name", LIKE_NUMPY)
def test_an_expression_gives_what_it_does_in_numpy(name):
    if name == "concat":
        needs(numpy="2.0")
    array, expression = LIKE_NUMPY[name]
    assert_matches(built(expression, array), np.asarray(expression(np, array)))


def test_activations_match_their_formulas():
    array = FLOATS * 5
    results = built(lambda g, x: [g.relu(x), g.relu6(x), g.sigmoid(x), g.softmax(x, 1)], array)
    powers = np.exp(array)
    expected = (
        array.clip(0),
        array.clip(0, 6),
        powers / (1 + powers),
        powers / powers.sum(1)[:, None],
    )
    for actual, formula in zip(results, expected, strict=True):
        assert_matches(actual, formula)


def test_a_cast_changes_the_type():
    assert_matches(built(lambda g, x: g.cast(x > 0, "uint8"), FLOATS), np.uint8(FLOATS > 0))


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda g, x: x + np.ones(5), "broadcast"),
        (lambda g, x: x + g.cast(x, "int32"), "one type"),
        (lambda g, x: g.cast(x, "uint8") * 0.5, "does not fit"),
        (lambda g, x: x + "one", "neither a number"),
        (lambda g, x: x + tilert.Graph().input("z", (1,)), "another graph"),
        (lambda g, x: g.cast(x, "floaty"), "not a type"),
        (lambda g, x: g.sum(x, (1, -2)), "twice"),
        (lambda g, x: g.argmax(x, 3), "out of range"),
        (lambda g, x: g.reshape(x, (5, -1)), "do not fill"),
        (lambda g, x: g.pad(x, -1), "negative"),
        (lambda g, x: g.pad(x, 0.5), "whole number"),
        (lambda g, x: g.pad(x, [(1, 1)] * 2), "each of 3 axes"),
        (lambda g, x: g.pad(x, 1, "median"), "mode"),
        (lambda g, x: g.pad(x, 1, constant_values=(1, 2)), "one value"),
        (lambda g, x: g.relu(x, name="x"), "taken"),
        (lambda g, x: g.input("z", (-1,)), "negative"),
        (lambda g, x: g.output(FLOATS), "must be a value"),
    ],
)
def test_a_bad_node_is_refused_and_the_graph_still_works(add, message):
    g = tilert.Graph()
    x = g.input("x", FLOATS.shape)
    with pytest.raises(tilert.ModelError, match=message):
        add(g, x)
    g.output(x * 2)
    assert_matches(tilert.reference.run(g, FLOATS)[0], FLOATS * 2)


def test_a_graph_needs_an_output():
    with pytest.raises(tilert.ModelError, match="no outputs"):
        tilert.load(tilert.Graph())


def test_a_loaded_graph_ignores_later_changes_and_can_be_pickled():
    g, weights = tilert.Graph(), np.ones(4, "float32")
    x = g.input("x", FLOATS.shape)
    g.output(x + weights, "y")
    model = tilert.load(g)
    weights[:] = 5
    g.output(x, "later")
    (y,) = run_everywhere(pickle.loads(pickle.dumps(model)), FLOATS)
    assert_matches(y, FLOATS + 1)


def test_a_named_node_can_be_asked_for():
    g = tilert.Graph()
    g.output(g.relu(g.input("x", FLOATS.shape), name="inner") + 1)
    assert_matches(tilert.reference.run(g, FLOATS, outputs=["inner"])["inner"], FLOATS.clip(0))
