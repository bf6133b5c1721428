import numpy as np
import onnx
import pytest

import tilert
from tests.formats.onnx.calls import Call, Stored, noise, run_in_onnx_runtime
from tests.formats.onnx.suite import EXECUTORS
from tests.matching import assert_matches
from tilert.formats import open_model
from tilert.ops.base import TensorSpec

SCALE, WIDE = np.float32(0.02), np.float32(0.05)
MIDDLE = np.uint8(120)


def quantised(*shape, seed=0):
    """A tensor, its scale and its zero point."""
    return noise(*shape, dtype="uint8", seed=seed), SCALE, np.uint8(131 - seed)


def scales(*shape):
    return np.abs(noise(*shape)) / 300 + np.float32(0.001)


def weights(*shape, axis):
    """With a scale for each channel. They have 7 bits, or ONNX Runtime's AVX2 sums saturate."""
    return noise(*shape, dtype="int8") // 2, scales(shape[axis]), np.zeros(shape[axis], np.int8)


def assert_within_a_step(model, inputs):
    """Returns ONNX Runtime's output."""
    (expected,) = run_in_onnx_runtime(model, inputs)
    for execute in EXECUTORS.values():
        (actual,) = execute(model, inputs).values()
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert np.abs(actual.astype(int) - expected).max() <= 1
    return expected


def test_the_worked_example_of_a_quantised_convolution():
    x, w = (np.full((1, 1, 1, 1), value, np.uint8) for value in (132, 106))
    half, quarter = np.float32(0.5), np.float32(0.25)
    inputs = x, half, np.uint8(128), w, quarter, np.uint8(100), quarter, np.uint8(10)
    assert Call("QLinearConv", *inputs, np.array([8], np.int32)).run().item() == 26


@pytest.mark.parametrize(
    ("axis", "block", "shape"),
    [(0, 0, (4,)), (-1, 0, (7,)), (0, 2, (2, 7)), (1, 3, (4, 3)), (1, 9, (4, 1))],
)
def test_quantisation_by_axis_and_by_block_matches_onnx_runtime(axis, block, shape):
    parameters = scales(*shape) * 9, noise(*shape, dtype="int8") // 4
    q = Call("QuantizeLinear", noise(4, 7), *parameters, axis=axis, block_size=block)
    q.assert_as_onnx_runtime(np.int8)
    Call("DequantizeLinear", q, *parameters, axis=axis, block_size=block).assert_as_onnx_runtime()


@pytest.mark.parametrize("x", [noise(50), np.abs(noise(9)), -np.abs(noise(9)), noise(4) * 0])
def test_dynamic_quantisation_matches_onnx_runtime(x):
    Call("DynamicQuantizeLinear", x, outputs=3).assert_as_onnx_runtime(
        np.uint8, np.float32, np.uint8
    )


@pytest.mark.parametrize("depth", [0, 256, 257, 1500])
def test_integer_products_are_exact_beyond_float32(depth):
    a, b = noise(3, depth, dtype="uint8") | 0xF0, noise(depth, 4, dtype="uint8") | 0xF0
    row_zeros, column_zeros = np.arange(3, dtype=np.uint8), np.arange(4, dtype=np.uint8)
    expected = (a.astype(np.int32) - row_zeros[:, None]) @ (b.astype(np.int32) - column_zeros)
    assert_matches(Call("MatMulInteger", a, b, row_zeros, column_zeros).run(np.int32), expected)


@pytest.mark.parametrize(("channels", "taps"), [(8, 1), (300, 1), (64, 3)])
def test_integer_convolutions_are_exact_beyond_float32(channels, taps):
    x, w = noise(1, channels, 9, 9, dtype="uint8"), noise(32, channels, taps, taps, dtype="uint8")
    call = Call("ConvInteger", x | 0xF0, w | 0xF0, np.uint8(3), np.uint8(1), pads=[1] * 4)
    call.assert_as_onnx_runtime(np.int32)


@pytest.mark.parametrize(
    ("image", "filters", "settings"),
    [
        ((2, 100, 1, 7), (4, 100, 3, 3), {"pads": [2, 0, 0, 1]}),
        ((1, 30, 9, 8), (4, 30, 5, 3), {"strides": [2, 1], "dilations": [1, 2]}),
        ((1, 20, 6, 6), (20, 1, 3, 3), {"group": 20, "auto_pad": "SAME_UPPER"}),
        ((1, 100, 11), (3, 100, 7), {}),
    ],
)
def test_common_integer_convolutions_need_no_float64(image, filters, settings):
    x, w = (noise(*shape, dtype="uint8") | 0xF0 for shape in (image, filters))
    call = Call("ConvInteger", x, Stored(w), Stored(np.uint8(3)), **settings)
    call.assert_as_onnx_runtime(np.int32)
    graph = open_model(call.model(np.int32)).trace([TensorSpec(x.shape, x.dtype)])
    assert np.dtype("float64") not in {value.dtype for value in graph.computed()}


@pytest.mark.parametrize("group", [1, 2])
def test_stored_integer_filters_are_not_transformed(group):
    x, w = noise(1, 64, 24, 24, dtype="uint8"), noise(64, 64 // group, 3, 3, dtype="uint8")
    call = Call("ConvInteger", x | 0xF0, Stored(w | 0xF0), pads=[1] * 4, group=group)
    model = call.model(np.int32)
    (expected,) = run_in_onnx_runtime(model, call.inputs)
    assert_matches(tilert.Session(model, workers=0).run(call.inputs)[0], expected)


IMAGE, ROWS = quantised(2, 4, 7, 6), quantised(3, 9)
BIAS = np.arange(6, dtype=np.int32) * 500 - 900
CONTRIB = [
    ("QLinearAdd", (*IMAGE, *quantised(6, seed=1), WIDE, MIDDLE), {}),
    ("QLinearMul", (*IMAGE, *quantised(4, 1, 1, seed=1), WIDE, MIDDLE), {}),
    ("QLinearSigmoid", (*IMAGE, np.float32(1 / 256), np.uint8(0)), {}),
    ("QLinearLeakyRelu", (*IMAGE, SCALE, MIDDLE), {"alpha": 0.2}),
    ("QLinearSoftmax", (*IMAGE, np.float32(1 / 256), np.uint8(0)), {"axis": 1, "opset": 13}),
    ("QLinearGlobalAveragePool", (*IMAGE, SCALE, MIDDLE), {}),
    ("QLinearGlobalAveragePool", (*IMAGE, SCALE, MIDDLE), {"channels_last": 1}),
    ("QLinearAveragePool", (*IMAGE, SCALE, MIDDLE), {"kernel_shape": [3, 3], "pads": [1] * 4}),
    ("QLinearAveragePool", (*IMAGE, SCALE, MIDDLE), {"kernel_shape": [2, 3], "channels_last": 1}),
    ("QLinearConcat", (WIDE, MIDDLE, *IMAGE, *quantised(2, 1, 7, 6, seed=1)), {"axis": 1}),
    ("QLinearWhere", (noise(7, 6) > 0, *IMAGE, *quantised(6, seed=1), WIDE, MIDDLE), {}),
    ("QGemm", (*ROWS, *weights(6, 9, axis=0), BIAS, WIDE, MIDDLE), {"transB": 1}),
]


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        (
            "QLinearConv",
            (*IMAGE, *weights(6, 2, 3, 3, axis=0), WIDE, MIDDLE, BIAS),
            {"group": 2, "pads": [1, 0, 2, 1], "strides": [2, 1]},
        ),
        ("QLinearMatMul", (*IMAGE, *weights(6, 5, axis=1), WIDE, MIDDLE), {}),
        *((f"com.microsoft::{op_type}", *rest) for op_type, *rest in CONTRIB),
    ],
)
def test_quantised_operators_are_within_a_step_of_onnx_runtime(op_type, inputs, attributes):
    operands = (x if x is IMAGE[0] or x is ROWS[0] else Stored(x) for x in inputs)
    call = Call(op_type, *operands, attributes=attributes)
    assert_within_a_step(call.model(), call.inputs)


def test_qgemm_without_an_output_scale_gives_real_numbers():
    call = Call("com.microsoft::QGemm", *ROWS, *weights(9, 6, axis=1), BIAS, alpha=0.5)
    call.assert_as_onnx_runtime(np.float32)


def test_each_layer_of_a_trained_qdq_model_is_within_a_step_of_onnx_runtime(models):
    model = onnx.shape_inference.infer_shapes(onnx.load(models / "micro_kws_int8_qdq.onnx"))
    x = np.abs(noise(20, 1960)) * np.linspace(0.5, 10, 20, dtype=np.float32)[:, None]
    inputs, extractor = {model.graph.input[0].name: x}, onnx.utils.Extractor(model)
    for node in model.graph.node:
        if node.op_type == "QuantizeLinear":
            layer = extractor.extract_model(list(inputs), node.output)
            inputs = {node.output[0]: assert_within_a_step(layer, inputs)}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (Call("QuantizeLinear", noise(4, 7), scales(4)), "shape"),
        (Call("QuantizeLinear", noise(4, 7), scales(4, 2), block_size=2), "shape"),
        (Call("QuantizeLinear", noise(4), SCALE, MIDDLE, output_dtype=3), "int8"),
        (Call("MatMulInteger", noise(2, 2), noise(2, 2)), "float32"),
    ],
)
def test_bad_nodes_are_refused(call, message):
    with pytest.raises(tilert.ModelError, match=message):
        call.run()
