import numpy as np
import pytest

from tilert.cli.differences import compare
from tilert.kernels.numpy import elementwise
from tilert.kernels.numpy.elementwise import FUNCTIONS

VERIFY = "verify model.onnx --kernels numpy --workers 0"
FLOATS = "(float[N,50] x) => (float[N,50] y)"
CHAIN = '["first"] a = Abs(x) ["second"] b = Sqrt(a) ["third"] y = Tanh(b)'


def spoil(monkeypatch, name, function):
    wrong = FUNCTIONS[name]._replace(apply=lambda x, out: np.copyto(out, function(x)))
    monkeypatch.setitem(FUNCTIONS, name, wrong)


def test_a_sound_model_matches(tilert, model):
    model(FLOATS, CHAIN)
    outcome = tilert(f"{VERIFY} --shape 4x50 --max-tile-elements 50")
    assert '"y" matches the reference' in outcome.out
    assert "random float32 (4, 50)" in outcome.err


def test_the_first_node_that_differs_is_named(tilert, model, monkeypatch):
    model(FLOATS, CHAIN)
    spoil(monkeypatch, "sqrt", np.cbrt)
    assert 'first to differ is node "second" (Sqrt)' in tilert(VERIFY, code=1).out


def test_a_fault_that_needs_fusion_is_found(tilert, model, monkeypatch):
    def faulty(program, out, *inputs):
        elementwise.evaluate(program, out, *inputs)
        out += len(program) == 3

    model(FLOATS, CHAIN)
    monkeypatch.setattr("tilert.ops.elementwise.evaluate", faulty)
    out = tilert(VERIFY, code=1).out
    assert 'node "third" (Tanh)' in out
    assert "only when it is fused" in out


@pytest.mark.parametrize(("error", "code", "verdict"), [(1, 0, "That is rounding"), (2, 1, '"q"')])
def test_one_step_of_quantisation_is_no_fault(tilert, model, monkeypatch, error, code, verdict):
    scale = "s = Constant<value = float {0.1}>()"
    model(FLOATS, f'{scale} ["q"] q = QuantizeLinear(x, s) y = DequantizeLinear(q, s)')
    spoil(monkeypatch, "round", lambda x: np.rint(x) + error)
    assert verdict in tilert(VERIFY, code=code).out


@pytest.mark.parametrize(
    ("actual", "expected", "is_wrong"),
    [
        ([np.nan, np.inf, 100.005], [np.nan, np.inf, 100], False),
        ([np.nan, np.inf, 100.02], [np.nan, np.inf, 100], True),
        ([np.nan], [1.0], True),
        ([1.0], [np.inf], True),
        ([2**60], [2**60 + 1], True),
        ([1.0], [[1.0]], True),
    ],
)
def test_what_counts_as_a_difference(actual, expected, is_wrong):
    assert compare(np.array(actual), np.array(expected), 1e-4).is_wrong == is_wrong


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--shape x=big", "--shape takes"),
        pytest.param(f"--shape x={'9' * 5000}", "--shape takes", id="thousands of digits"),
        ("--shape z=1x50", 'no input "z"'),
        ("--shape 2x7", "the model takes (?, 50)"),
        (f"--shape {10**30}x50", "cannot have shape"),
        ("--mean 3", "are for files"),
    ],
)
def test_a_mistake_about_random_inputs_is_explained(tilert, model, flags, message):
    model(FLOATS, CHAIN)
    assert message in tilert(f"{VERIFY} {flags}", code=2).err


def test_a_random_model_is_held_to_the_same_numbers(tilert, model, monkeypatch):
    model(FLOATS, 'n = RandomNormalLike(x) ["first"] a = Abs(n) ["second"] y = Sqrt(a)')
    assert '"y" matches the reference' in tilert(VERIFY).out
    spoil(monkeypatch, "sqrt", np.cbrt)
    assert 'first to differ is node "second"' in tilert(f"{VERIFY} --seed 3", code=1).out
