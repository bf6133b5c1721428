"""ONNX's retired experimental operators give what ONNX Runtime does."""

import pytest

import tilert
from tests.formats.onnx.calls import Call, ints, noise, run_in_onnx_runtime
from tests.matching import assert_matches

X = noise(2, 3, 5, 6)


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes"),
    [
        ("Affine", (), {"alpha": 2.0, "beta": -1.0}),
        ("Crop", (), {"border": [1, 2, 3, 0]}),
        ("Crop", (), {"border": [1, 2, 0, 1], "scale": [3, 2]}),
        ("DynamicSlice", (ints(1, -4), ints(9, -1), ints(1, 3)), {}),
        ("ImageScaler", (), {"scale": 2.0, "bias": [1.0, 2.0, 3.0]}),
        ("MeanVarianceNormalization", (), {}),
        ("MeanVarianceNormalization", (), {"across_channels": 1}),
        ("MeanVarianceNormalization", (), {"normalize_variance": 0}),
        ("MemcpyToHost", (), {}),
        ("ParametricSoftplus", (), {"alpha": 2.0, "beta": 3.0}),
        ("Scale", (), {"scale": 3.0}),
        ("ScaledTanh", (), {"alpha": 2.0, "beta": 0.5}),
        ("ThresholdedRelu", (), {"alpha": 0.5}),
    ],
)
def test_each_is_as_in_onnx_runtime(op_type, operands, attributes):
    call = Call(op_type, X, *operands, opset=8, attributes=attributes)
    (expected,) = run_in_onnx_runtime(call.model(), call.inputs)
    assert_matches(tilert.reference.run(call.model(), call.inputs)[0], expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (Call("Crop", X, border=[4, 0, 3, 0], opset=8), "too much"),
        (Call("Crop", X, border=[0, 1, 0, 0], scale=[5, 1], opset=8), "too much"),
        (Call("ImageScaler", X, bias=[1.0], opset=8), "each of 3 channels"),
        (Call("ScaledTanh", X, opset=8), "alpha"),
        (Call("MeanVarianceNormalization", X, across_channels=1, opset=9), "no attribute"),
    ],
)
def test_bad_nodes_are_refused(call, message):
    with pytest.raises(tilert.ModelError, match=message):
        tilert.load(call.model())
