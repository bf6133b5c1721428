"""A feed that ONNX Runtime takes gives the same outputs."""

import numpy as np
import onnxruntime
import pytest

import tilert
from tests.formats.onnx.models import parse
from tests.ort.both import RELU, X, assert_same, onnx_bytes
from tilert import ort

SCALED = onnx_bytes("(float[1, 2] x, float k) => (float[1, 2] y) { y = Mul(x, k) }")
DEFAULT = "(float[1, 2] x, float[2] k) => (float[1, 2] y) { y = Mul(x, k) }"
WITH_DEFAULT = onnx_bytes(DEFAULT, k=np.float32([1, 2]))


def copying(kind):
    return onnx_bytes(f"({kind}[2] x) => ({kind}[2] y) {{ y = Identity(x) }}")


CASES = {
    "integers for floats": (RELU, {"x": [[-1, 2]]}),
    "booleans for floats": (RELU, {"x": [[True, False]]}),
    "a list of arrays": (RELU, {"x": [X[0], X[0]]}),
    "floats for integers": (copying("int64"), {"x": [3.0, -4.0]}),
    "integers for booleans": (copying("bool"), {"x": [2, 0]}),
    "a list of strings": (copying("string"), {"x": ["a", "bc"]}),
    "None for an unknown name": (RELU, {"x": X, "other": None}),
    "a scalar with an axis": (SCALED, {"x": X, "k": np.float32([3])}),
    "a scalar as a list": (SCALED, {"x": X, "k": [3]}),
    "a scalar that adds axes": (SCALED, {"x": X, "k": np.float32([[[3]], [[4]]])}),
    "a default left out": (WITH_DEFAULT, {"x": X}),
    "a default as None": (WITH_DEFAULT, {"x": X, "k": None}),
    "a default overridden": (WITH_DEFAULT, {"x": X, "k": np.float32([5, 7])}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_lenient_feed_gives_the_same_outputs(case):
    model, feed = CASES[case]
    assert_same(lambda module: module.InferenceSession(model).run(None, feed))


def test_one_session_takes_a_scalar_with_and_without_axes():
    def run(module):
        session, scales = module.InferenceSession(SCALED), (2, [3], 4, [[5, 6]])
        return [session.run(None, {"x": X, "k": np.array(k, np.float32)})[0] for k in scales]

    assert_same(run)


@pytest.mark.parametrize("ir_version", [3, 10])
def test_the_same_initializers_are_overridable(ir_version):
    model = parse(DEFAULT, opset=8, k=np.float32([1, 2]))
    model.ir_version = ir_version

    def describe(module):
        session = module.InferenceSession(model.SerializeToString())
        return list(map(str, (*session.get_inputs(), "|", *session.get_overridable_initializers())))

    assert describe(ort) == describe(onnxruntime)


@pytest.mark.parametrize("cells", [[1, 300], [np.int64(1), np.int64(300)]])
def test_integers_that_do_not_fit_are_refused(cells):
    with pytest.raises(tilert.InputError, match="too wide"):
        ort.InferenceSession(copying("uint8")).run(None, {"x": cells})


@pytest.mark.parametrize("feed", [X, (X,), {"x": X[0]}, {"x": X.astype(np.float64)}])
def test_what_only_a_session_takes_is_taken_too(feed):
    assert ort.InferenceSession(RELU).run("y", feed)[0].tolist() == [[0, 2]]
