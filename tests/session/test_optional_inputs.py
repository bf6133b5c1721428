"""An ONNX input that has an initializer takes what is fed, and else that default."""

import pickle

import numpy as np
import pytest

import tilert
import tilert.dask
from tests.formats.onnx.calls import floats, ints, noise, run_in_onnx_runtime
from tests.formats.onnx.models import parse
from tests.matching import assert_matches

X = noise(2, 80)


def model():
    return parse(
        """(float[1] gain, float[2,80] x, int64[?] shape) => (float[] y) {
            p = MatMul(x, w) s = Mul(p, gain) y = Reshape(s, shape)
        }""",
        gain=floats(2),
        shape=ints(-1),
        w=noise(80, 80),
    )


def test_any_of_them_may_be_fed_in_any_run():
    session = tilert.Session(model(), workers=0, kernels="numpy")
    assert [port.name for port in session.inputs] == ["x"]
    copy = pickle.loads(pickle.dumps(session))
    for fed in {"gain": floats(3)}, {}, {"shape": ints(4, -1), "gain": floats(5)}:
        (expected,) = run_in_onnx_runtime(model(), inputs := {"x": X} | fed)
        assert_matches(session.run(inputs)[0], expected)
        assert_matches(tilert.reference.run(model(), inputs)[0], expected)
    assert_matches(copy.run(inputs, into=np.empty_like(expected))[0], expected)
    assert_matches(copy.run(inputs, pad=True)[0], expected)


def test_dask_takes_them():
    inputs, session = {"x": X, "gain": floats(3)}, tilert.Session(model(), kernels="numpy")
    y = tilert.dask.run(session, inputs)["y"].compute(scheduler="synchronous")
    assert_matches(y, run_in_onnx_runtime(model(), inputs)[0])


def test_one_that_is_not_fed_is_a_constant_and_the_variants_share_their_weights():
    session = tilert.Session(loaded := tilert.load(model()))
    assert list(session.plan().inputs) == ["x"]
    assert list(session.plan({"x": X.shape, "gain": (1,)}).inputs) == ["x", "gain"]
    variant, keys = loaded.feeding(["gain"]), []
    assert [port.name for port in variant.optional_inputs] == ["shape"]
    for each in loaded, variant:
        graph = each.trace([port.fixed_spec() for port in each.inputs], names=["w"])
        keys.append(graph.outputs["w"].constant.key)
    assert keys[0] == keys[1]


def test_they_are_checked_as_other_inputs_are():
    with pytest.raises(tilert.InputError, match=r'"gain" has shape \(2,\)'):
        tilert.reference.run(model(), {"x": X, "gain": floats(1, 2)})
    with pytest.raises(tilert.InputError, match='"x" is missing'):
        tilert.reference.run(model(), {"gain": floats(1)})


def test_before_ir_version_4_they_are_constants():
    old = model()
    old.ir_version = 3
    assert tilert.load(old).optional_inputs == ()
    with pytest.raises(tilert.InputError, match='no input "gain"'):
        tilert.reference.run(old, {"x": X, "gain": floats(1)})
