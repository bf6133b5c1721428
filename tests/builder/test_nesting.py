"""`Graph.call` puts a loaded model into a graph."""

import numpy as np
import pytest

import tilert
from tests.formats.onnx.models import parse
from tests.matching import assert_matches
from tests.running import built

PAIR = """(float[1, 3] a, float[1, 3] b) => (float[1, 3] sum, float[1, 3] difference) {
    sum = Add(a, b)
    difference = Sub(a, b)
}"""
ROW = np.float32([[1, 2, 4]])


@pytest.mark.parametrize(
    "arrange",
    [lambda x: (x * 3, x), lambda x: [x * 3, ROW], lambda x: {"b": x, "a": x * 3}],
    ids=["tuple", "list", "dict"],
)
def test_inputs_go_by_order_or_name_and_so_do_outputs(arrange):
    def make(g, x):
        outputs = g.call(tilert.load(parse(PAIR)), arrange(x))
        return [outputs[0], outputs["difference"] + 1]

    assert [y.tolist() for y in built(make, ROW)] == [[[4, 8, 16]], [[3, 5, 9]]]


def test_a_model_can_be_called_twice_and_at_other_sizes():
    model, array = tilert.load(parse(PAIR), any_size=True), np.ones((2, 5), "float32")
    y = built(lambda g, x: g.call(model, tuple(g.call(model, (x, x))))[0], array)
    assert_matches(y, array * 2)


def test_floats_are_converted_and_axes_of_one_added():
    y = built(lambda g, x: g.call(tilert.load(parse(PAIR)), (x, x))[0], np.float64([1, 2, 4]))
    assert_matches(y, ROW * 2)


def test_a_model_may_branch_on_data_if_its_outputs_have_fixed_sizes():
    text = """(float[1, 3] x, bool flag) => (float[1, SIZE] y) {
        y = If(flag) <then_branch = a() => (float[1, 3] z) { z = Add(x, x) },
                      else_branch = b() => (float[1, 3] z) { z = Mul(x, x) }>
    }"""
    fixed, free = (tilert.load(parse(text.replace("SIZE", size))) for size in "3?")
    for flag, expected in ((True, ROW + ROW), (False, ROW * ROW)):
        assert_matches(built(lambda g, *x: g.call(fixed, x)[0], ROW, np.array(flag)), expected)
    with pytest.raises(tilert.UnsupportedError, match="depends on data"):
        built(lambda g, *x: g.call(free, x)[0], ROW, np.array(True))


@pytest.mark.parametrize(
    ("arrange", "message"),
    [
        (lambda g, x: x, "has 2 inputs"),
        (lambda g, x: {"a": x, "c": x}, 'no input "c"'),
        (lambda g, x: (x, g.cast(x, "int32")), "g.cast"),
        (lambda g, x: (x, g.concat([x, x], 1)), "any_size"),
    ],
)
def test_unsuitable_inputs_are_refused(arrange, message):
    with pytest.raises(tilert.ModelError, match=message):
        built(lambda g, x: g.call(tilert.load(parse(PAIR)), arrange(g, x)), ROW)
