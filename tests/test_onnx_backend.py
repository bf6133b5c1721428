"""ONNX's backend interface."""

import numpy as np
import pytest
from onnx import helper

import tilert
from tests.formats.onnx.models import parse
from tilert import onnx_backend

X = np.float32([1, 2, 3])
MODEL = parse("""(float[3] a, float[3] b) => (float[3] sum, float[3] difference) {
    sum = Add(a, b)
    difference = Sub(a, b)
}""")


@pytest.mark.parametrize("inputs", [[X * 3, X], (X * 3, X), {"b": X, "a": X * 3}])
def test_outputs_come_as_a_tuple_that_also_takes_names(inputs):
    outputs = onnx_backend.prepare(MODEL, workers=0, rtol=1e-3).run(inputs)
    assert [y.tolist() for y in outputs] == [[4, 8, 12], [2, 4, 6]]
    assert outputs["difference"] is outputs[1]


def test_a_model_or_a_node_runs_in_one_call():
    assert onnx_backend.run_model(MODEL, [X, X])[0].tolist() == [2, 4, 6]
    (less,) = onnx_backend.run_node(helper.make_node("Less", ["a", "b"], ["y"]), [X, X[::-1]])
    assert (less.dtype, less.tolist()) == (bool, [True, False, False])


def test_only_the_cpu_is_supported():
    assert [onnx_backend.supports_device(name) for name in ("CPU", "CUDA:0")] == [True, False]
    with pytest.raises(tilert.InputError, match="CUDA"):
        onnx_backend.prepare(MODEL, "CUDA")


def test_a_model_with_an_unknown_operator_is_not_compatible():
    assert onnx_backend.is_compatible(MODEL)
    assert not onnx_backend.is_compatible(parse("(float x) => (float y) { y = my.Unknown(x) }"))
