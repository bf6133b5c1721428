"""Quantised tensors, and the other ways in which weights are stored."""

from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from tests.formats.tflite.cases import CASES, RANDOM, lstm, weights
from tests.formats.tflite.files import Operator, Tensor, computed, litert, options
from tests.matching import assert_matches
from tilert import load, reference
from tilert.graph.core import ancestors

FILTERS = {
    "CONV_2D": (0, 1, 2, 0),
    "DEPTHWISE_CONV_2D": (0, 1, 2, 3),
    "FULLY_CONNECTED": (0, 1, 2, 0),
    "TRANSPOSE_CONV": (2, 1, 3, 0),
}
"""The places of the input, the filter and the bias, and the filter's axis of output channels."""
RESCALING = {
    *FILTERS,
    *("ADD", "SUB", "MUL", "MEAN", "SUM", "LEAKY_RELU", "RELU", "RELU6", "ABS", "BATCH_MATMUL"),
}
KEEPING = {
    *("AVERAGE_POOL_2D", "MAX_POOL_2D", "MAXIMUM", "REDUCE_MAX", "RESIZE_NEAREST_NEIGHBOR"),
    *("RESHAPE", "TRANSPOSE", "CONCATENATION", "PACK", "SPLIT_V", "PAD", "PADV2", "MIRROR_PAD"),
    *("STRIDED_SLICE", "GATHER", "SPACE_TO_BATCH_ND", "RESIZE_BILINEAR"),
}
"""Their inputs and outputs must be quantised alike."""
NO_PEER = {("ABS", "uint8"), ("BATCH_MATMUL", "uint8"), ("RESIZE_BILINEAR", "int16")}
"""LiteRT lacks the first two, and keeps only 10 bits of the last one's coordinates."""


def parameters(dtype, *arrays):
    """A scale and a zero point that cover the arrays. Those of int16 are symmetric."""
    low, high = (float(pick(0, *(pick(x.flat) for x in arrays))) for pick in (min, max))
    if dtype == "int16":
        return max(-low, high) / 32767, 0
    scale = (high - low) / 255
    return scale, np.iinfo(dtype).min - round(low / scale)


def quantised(tensor, dtype, scale, zero_point=0, axis=0):
    along = np.reshape(
        scale, (-1,) + (1,) * (tensor.array.ndim - axis - 1) if np.ndim(scale) else ()
    )
    limits = np.iinfo(dtype)
    cells = np.clip(np.rint(tensor.array / along) + zero_point, limits.min, limits.max)
    return replace(tensor, array=cells.astype(dtype), scale=scale, zero_point=zero_point, axis=axis)


def by_channel(tensor, axis):
    others = tuple(n for n in range(tensor.array.ndim) if n != axis)
    return quantised(tensor, "int8", np.abs(tensor.array).max(others) / 127, axis=axis)


def integer_form(operator, dtype):
    """The operator as a converter would quantise it."""
    results = litert(*operator.alone())
    floats = [x for x in operator.inputs if x and x.array.dtype == np.float32]
    shared = operator.kind in KEEPING and parameters(dtype, *results, *(x.array for x in floats))
    inputs = [
        quantised(x, dtype, *(shared or parameters(dtype, x.array))) if x in floats else x
        for x in operator.inputs
    ]
    if operator.kind in FILTERS:
        x, filters, bias, axis = FILTERS[operator.kind]
        if dtype != "uint8":
            inputs[filters] = by_channel(operator.inputs[filters], axis)
        if inputs[bias]:
            wide, scale = "int64" if dtype == "int16" else "int32", inputs[filters].scale
            inputs[bias] = quantised(operator.inputs[bias], wide, inputs[x].scale * scale)
    outputs = [computed(dtype, *(shared or parameters(dtype, y))) for y in results]
    return replace(operator, inputs=inputs, outputs=outputs)


def steps_from_litert(data, inputs):
    pairs = list(zip(reference.run(data, inputs).values(), litert(data, inputs), strict=True))
    assert all((a.shape, a.dtype) == (b.shape, b.dtype) for a, b in pairs)
    return max(np.abs(a.astype(int) - b).max() for a, b in pairs)


def integer_cases():
    for case in CASES:
        if case.kind in RESCALING | KEEPING and case.outputs[0].array.dtype == np.float32:
            for dtype in ("uint8", "int8", "int16"):
                if (case.kind, dtype) not in NO_PEER:
                    yield pytest.param(case, dtype, id=f"{case.kind}-{dtype}")


@pytest.mark.parametrize(("operator", "dtype"), list(integer_cases()))
def test_a_quantised_operator_is_within_a_step_of_litert(operator, dtype):
    assert steps_from_litert(*integer_form(operator, dtype).alone()) <= 1


@pytest.mark.parametrize(
    ("kind", "settings", "scale", "zero_point"),
    [
        ("LOGISTIC", None, 1 / 256, -128),
        ("TANH", None, 1 / 128, 0),
        ("SOFTMAX", options("Softmax", beta=1), 1 / 256, -128),
        ("HARD_SWISH", None, 0.05, -100),
        ("QUANTIZE", None, 0.03, 7),
    ],
)
def test_a_quantised_function_is_within_a_step_of_litert(kind, settings, scale, zero_point):
    x = Tensor(RANDOM.permutation(256).astype(np.int8).reshape(-1, 4), 0.04, 5)
    operator = Operator(kind, [x], settings, [computed("int8", scale, zero_point)])
    assert steps_from_litert(*operator.alone()) <= 1


def test_an_integer_lstm_is_close_to_litert():
    """LiteRT rounds its gates and its state at every step, so the two drift apart a little."""
    operator = lstm()
    x, *parameters = operator.inputs
    x, result = quantised(x, "int8", 0.08, 3), computed("int8", 1 / 128, 0)
    matrices = [quantised(w, "int8", 0.03) for w in parameters[:8]]
    biases = [quantised(b, "int32", 0.08 * 0.03) for b in parameters[11:15]]
    hidden = computed("int8", 1 / 128, 0, shape=(5, 6), isVariable=True)
    cell = computed("int16", 2**-11, 0, shape=(5, 6), isVariable=True)
    inputs = [x, *matrices, *[None] * 3, *biases, None, None, hidden, cell, *[None] * 4]
    inner = [*(computed() for _ in range(4)), computed("int8", 1 / 128, 0)]
    operator = replace(operator, inputs=inputs, outputs=[result], intermediates=inner)
    assert steps_from_litert(*operator.alone()) <= 2


def test_a_quantised_convolution_computes_the_real_values():
    x = Tensor(np.full((1, 1, 1, 1), 132, np.uint8), 0.5, 128)
    filters = Tensor(np.full((1, 1, 1, 1), 106, np.uint8), 0.25, 100, stored=True)
    bias, output = Tensor(np.int32([8]), 0.125, stored=True), computed("uint8", 0.25, 10)
    settings = options("Conv2D", strideW=1, strideH=1)
    data, inputs = Operator("CONV_2D", [x, filters, bias], settings, [output]).alone()
    assert reference.run(data, inputs)[0].item() == 26
    model = load(data)
    ports = (*model.inputs, *model.outputs)
    assert [(port.scale, port.zero_point) for port in ports] == [(0.5, 128), (0.25, 10)]


def test_a_concatenation_moves_the_integers_only_if_the_quantisation_agrees():
    def types_and_result(scale):
        x, y = Tensor(np.uint8([9, 13]), 0.5, 5), computed("uint8", scale, 5)
        data, inputs = Operator("CONCATENATION", [x, x], options("Concatenation"), [y]).alone()
        model = load(data)
        values = ancestors(model.trace([model.inputs[0].fixed_spec()]).outputs.values())
        assert steps_from_litert(data, inputs) == 0
        return {x.dtype.name for x in values}, reference.run(model, inputs)[0].tolist()

    assert types_and_result(0.5) == ({"uint8"}, [9, 13, 9, 13])
    assert types_and_result(1.0) == ({"uint8", "float32"}, [7, 9, 7, 9])


def dense_layer(matrix):
    x = Tensor(np.eye(matrix.array.shape[1], dtype=np.float32))
    return Operator("FULLY_CONNECTED", [x, matrix, None], options("FullyConnected")).alone()


@pytest.mark.parametrize("declared", ["int8", "uint8"])
def test_hybrid_weights_are_computed_in_float(declared):
    cells = RANDOM.integers(-127, 128, (5, 8), np.int8)
    data, inputs = dense_layer(Tensor(cells.view(declared), 0.25, stored=True))
    assert_matches(reference.run(data, inputs)[0], cells.T * np.float32(0.25))
    assert_matches(litert(data, inputs)[0], cells.T * np.float32(0.25))


def test_weights_of_four_bits_match_litert():
    data = RANDOM.bytes(8)
    fields = {"type": schema.TensorType.INT4}
    packed = Tensor(np.zeros((3, 5), np.int8), 0.5, stored=True, fields=fields, data=data)
    data, inputs = Operator("DEQUANTIZE", [packed]).alone()
    assert_matches(reference.run(data, inputs)[0], *litert(data, inputs))


def sparse(dense, block):
    """Compressed rows of blocks."""
    blocks = dense.reshape(len(dense) // block[0], block[0], -1, block[1]).transpose(0, 2, 1, 3)
    kept = blocks.any((2, 3))
    edges, columns = np.cumsum([0, *kept.sum(1)]).tolist(), kept.nonzero()[1].tolist()
    compressed = schema.DimensionMetadataT(
        1, 0, 1, schema.Int32VectorT(edges), 3, schema.Uint8VectorT(columns)
    )
    rows, *inner = (schema.DimensionMetadataT(0, size) for size in (len(blocks), *block))
    sparsity = schema.SparsityParametersT([0, 1, 2, 3], [0, 1], [rows, compressed, *inner])
    return Tensor(dense, stored=True, fields={"sparsity": sparsity}, data=blocks[kept].tobytes())


@pytest.mark.parametrize("block", [(1, 1), (1, 4), (2, 3)])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_sparse_weights_become_dense(block, dtype):
    dense = (weights(6, 12) * (RANDOM.random((6, 12)) < 0.2)).astype(dtype)
    data, inputs = Operator("DENSIFY", [sparse(dense, block)], outputs=[computed(dtype)]).alone()
    np.testing.assert_array_equal(reference.run(data, inputs)[0], dense, strict=True)
    np.testing.assert_array_equal(litert(data, inputs)[0], dense)


@pytest.mark.parametrize(
    ("first", "expected"), [(b"cat", ["d\0g", "", "cat"]), (b"c\xfft", [b"d\0g", b"", b"c\xfft"])]
)
def test_stored_strings_are_text_if_they_are_utf_8(first, expected):
    table = np.int32([3, 20, 23, 23, 26]).tobytes() + first + b"" + b"d\0g"
    labels = Tensor(np.empty(3, object), stored=True, data=table)
    picks = Tensor(np.int32([2, 1, 0]))
    data, inputs = Operator(
        "GATHER", [labels, picks], options("Gather"), [computed(object)]
    ).alone()
    assert reference.run(data, inputs)[0].tolist() == expected
