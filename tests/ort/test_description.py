"""A session reports the shapes that ONNX Runtime does, and infers them only when asked."""

import onnxruntime
import pytest

from tests.formats.onnx.models import parse
from tests.ort.both import RELU, X, onnx_bytes
from tilert import ort
from tilert.ort import description


@pytest.mark.parametrize(
    "graph",
    [
        "(float[n, 2] x) => (float[] y) { y = Relu(x) }",
        "(float[n, 2] x) => (float[a, b] y) { y = Relu(x) }",
        "(float[?, 2] x) => (float[a, ?] y) { y = Relu(x) }",
        "(float[?, 2] x) => (float[] y) { y = Transpose(x) }",
        "(float[n, 2] x) => (int64[] y) { y = NonZero(x) }",
        "(float[3, 2] x) => (int64[] y) { y = NonZero(x) }",
        "(float[3, 2] x) => (float[] y) { s = Shape(x) y = Expand(x, s) }",
        "(float[] x) => (float[] y) { y = Relu(x) }",
    ],
)
def test_output_shapes_are_inferred(graph):
    ours, theirs = (x.InferenceSession(onnx_bytes(graph)) for x in (ort, onnxruntime))
    assert str(ours.get_outputs()[0]) == str(theirs.get_outputs()[0])


def test_inference_waits_for_a_shape_to_be_read_and_is_done_once(monkeypatch):
    calls = []
    monkeypatch.setattr(description, "infer_shapes", lambda x: calls.append(x) or x)
    session = ort.InferenceSession(RELU)
    session.run([x.name for x in set(session.get_outputs())], {"x": X})
    assert not calls
    assert session.get_outputs()[0].shape == session.get_outputs()[0].shape == ["batch", 2]
    assert len(calls) == 1


def test_a_shape_is_the_callers_to_change():
    session = ort.InferenceSession(RELU)
    session.get_inputs()[0].shape[0] = 5
    assert session.get_inputs() == [ort.NodeArg("x", "tensor(float)", ["batch", 2])]


def test_overridden_sizes_are_reported():
    model = parse("(float[n, c, h] x) => (float[n, c, h] y) { y = Relu(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_CHANNEL"

    def shapes(module):
        options = module.SessionOptions()
        options.add_free_dimension_override_by_name("n", 4)
        options.add_free_dimension_override_by_denotation("DATA_CHANNEL", 3)
        session = module.InferenceSession(model.SerializeToString(), options)
        return [x.shape for x in session.get_inputs() + session.get_outputs()]

    assert shapes(ort) == shapes(onnxruntime)
