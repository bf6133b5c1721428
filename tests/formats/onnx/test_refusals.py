"""What is left out is refused by name, and an attribute that changes nothing is not refused."""

import numpy as np
import onnxruntime
import pytest

import tilert
from tests.formats.onnx.calls import Call, noise, run_in_onnx_runtime
from tests.formats.onnx.models import parse
from tests.matching import assert_matches
from tilert.formats.onnx.registry import IMPORTERS


def test_classical_machine_learning_is_refused_with_advice():
    with pytest.raises(tilert.UnsupportedError, match=r"(?s)ai.onnx.ml::Binarizer.*Hummingbird"):
        tilert.load(Call("ai.onnx.ml::Binarizer", noise(3)).model())


def test_an_ort_file_is_refused_with_advice(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "m.ort"), 4
    model = parse("(float[3] x) => (float[3] y) { y = Relu(x) }")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    with pytest.raises(tilert.ModelError, match=r"\.ort format; load the \.onnx file"):
        tilert.load(tmp_path / "m.ort")


def test_a_missing_feature_is_refused_only_if_it_is_switched_on():
    def attention(**attributes):
        operands = noise(1, 3, 4), noise(4, 12), np.zeros(12, "f")
        return Call("com.microsoft::Attention", *operands, num_heads=2, **attributes)

    call = attention(do_rotary=0, past_present_share_buffer=0, rotary_embedding_dim=32)
    (expected,) = run_in_onnx_runtime(call.model(), call.inputs)
    assert_matches(tilert.reference.run(call.model(), call.inputs)[0], expected)
    with pytest.raises(tilert.UnsupportedError, match='attribute "do_rotary"'):
        tilert.load(attention(do_rotary=1).model())


def test_each_attribute_of_a_supported_contrib_operator_may_be_given():
    for schema in onnxruntime.capi._pybind_state.get_all_operator_schema():
        if importer := IMPORTERS.get(f"{schema.domain}::{schema.name}"):
            assert schema.attributes.keys() <= {*importer.attributes, *importer.only_at}
