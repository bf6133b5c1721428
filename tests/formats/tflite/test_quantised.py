"""Scales and zero points that LiteRT ignores, and which operators have hybrid weights."""

from dataclasses import replace

import numpy as np
import pytest

from tests.formats.tflite.cases import CASES, RELU6, lstm
from tests.formats.tflite.files import Operator, Tensor, computed, litert, options
from tests.formats.tflite.test_weights import FILTERS, integer_form, quantised, steps_from_litert
from tests.matching import assert_matches
from tilert import reference

COPYING = [
    *("RESHAPE", "SQUEEZE", "TRANSPOSE", "SPLIT", "SPLIT_V", "PAD", "TILE", "BROADCAST_TO"),
    *("DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "RESIZE_NEAREST_NEIGHBOR", "SLICE", "STRIDED_SLICE"),
    *("REVERSE_V2", "GATHER", "GATHER_ND", "EMBEDDING_LOOKUP", "DYNAMIC_UPDATE_SLICE", "ONE_HOT"),
    *("SCATTER_ND", "SELECT", "SELECT_V2", "MAXIMUM", "MINIMUM", "MAX_POOL_2D", "NEG"),
]
"""LiteRT computes these on the integers alone, and rounds nothing."""


def first_case(kind):
    return next(case for case in CASES if case.kind == kind)


def with_unequal_scales(operator, dtype):
    """Each float tensor of the operator gets a scale and a zero point of its own."""
    middle, step = {"int8": (0, 1), "uint8": (128, 1), "int16": (0, 0)}[dtype]
    inputs = [
        quantised(x, dtype, 0.1 + 0.05 * n, middle + step * (3 + n))
        if x and x.array.dtype == np.float32
        else x
        for n, x in enumerate(operator.inputs)
    ]
    outputs = [computed(dtype, 0.07, middle - step * 6) for _ in operator.outputs]
    return replace(operator, inputs=inputs, outputs=outputs)


@pytest.mark.parametrize("kind", COPYING)
def test_an_operator_that_copies_integers_ignores_their_scales(kind):
    assert steps_from_litert(*with_unequal_scales(first_case(kind), "int8").alone()) == 0


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("AVERAGE_POOL_2D", "uint8"),
        ("RESIZE_BILINEAR", "uint8"),
        ("CONCATENATION", "uint8"),
        ("CONCATENATION", "int16"),
    ],
)
def test_an_operator_with_unequal_scales_is_within_a_step_of_litert(kind, dtype):
    assert steps_from_litert(*with_unequal_scales(first_case(kind), dtype).alone()) <= 1


def assert_gives(operator, expected, kernels="BUILTIN_REF"):
    data, inputs = operator.alone()
    assert reference.run(data, inputs)[0].ravel().tolist() == expected
    assert litert(data, inputs, kernels)[0].ravel().tolist() == expected


@pytest.mark.parametrize(
    ("kind", "expected"), [("FLOOR_DIV", [4, -4]), ("FLOOR_MOD", [1, 1])], ids=["div", "mod"]
)
def test_floor_division_is_that_of_the_integers(kind, expected):
    inputs = [Tensor(np.int8([9, -7]), 0.5, 3), Tensor(np.int8([2, 2]), 0.25, 1)]
    assert_gives(Operator(kind, inputs, outputs=[computed("int8", 0.1, 5)]), expected)


def test_the_largest_integer_is_copied():
    inputs, y = [Tensor(np.int8([[9, 40, -7]]), 0.5, 3), [1]], computed("int8", 0.1, 5, shape=(1,))
    assert_gives(Operator("REDUCE_MAX", inputs, options("Reducer"), [y]), [40], "AUTO")


def test_the_activation_of_a_pool_clips_by_the_outputs_scale():
    x = Tensor(np.uint8([2, 15, 99]).reshape(1, 1, 3, 1), 0.1, 0)
    window = {"strideW": 1, "strideH": 1, "filterWidth": 1, "filterHeight": 1}
    settings = options("Pool2D", fusedActivationFunction=RELU6, **window)
    assert_gives(Operator("MAX_POOL_2D", [x], settings, [computed("uint8", 0.5, 10)]), [10, 15, 22])


def test_a_uint8_softmax_ignores_its_outputs_zero_point():
    x, y = Tensor(np.uint8([[7, 7, 7, 7]]), 0.1, 3), computed("uint8", 1 / 256, 9)
    assert_gives(Operator("SOFTMAX", [x], options("Softmax", beta=1), [y]), [64] * 4)


def test_arithmetic_on_32_bits_ignores_scales():
    inputs = [Tensor(np.int32([5, 9]), 0.5, 1), Tensor(np.int32([1, 2]), 0.25)]
    assert_gives(Operator("ADD", inputs, options("Add"), [computed("int32", 2.0)]), [6, 11])


@pytest.mark.parametrize("scale", [None, 0.5])
@pytest.mark.parametrize("kind", FILTERS)
def test_a_bias_has_the_scale_of_the_products_whatever_it_declares(kind, scale):
    position = FILTERS[kind][2]
    case = next(x for x in CASES if x.kind == kind and x.inputs[position])
    operator = integer_form(case, "int8")
    expected = reference.run(*operator.alone())[0]
    operator.inputs[position] = replace(operator.inputs[position], scale=scale)
    np.testing.assert_array_equal(reference.run(*operator.alone())[0], expected)
    assert steps_from_litert(*operator.alone()) <= 1


def test_the_biases_of_an_integer_lstm_have_the_scale_of_the_products():
    operator = lstm()
    x, *parameters = operator.inputs
    matrices = [quantised(w, "int8", 0.03) for w in parameters[:8]]
    biases = [replace(quantised(b, "int32", 0.08 * 0.03), scale=1.0) for b in parameters[11:15]]
    hidden = computed("int8", 1 / 128, 0, shape=(5, 6), isVariable=True)
    cell = computed("int16", 2**-11, 0, shape=(5, 6), isVariable=True)
    inputs = [quantised(x, "int8", 0.08, 3), *matrices, *[None] * 3, *biases, None, None]
    operator = replace(
        operator,
        inputs=[*inputs, hidden, cell, *[None] * 4],
        outputs=[computed("int8", 1 / 128, 0)],
        intermediates=[*(computed() for _ in range(4)), computed("int8", 1 / 128, 0)],
    )
    assert steps_from_litert(*operator.alone()) <= 2


@pytest.mark.parametrize(("kind", "dtype"), [("CONV_2D", "float32"), ("DEPTHWISE_CONV_2D", "int8")])
def test_int8_weights_are_symmetric_where_litert_takes_them_to_be(kind, dtype):
    scale = None if dtype == "float32" else 1.0
    filters = Tensor(np.full((1, 1, 1, 1), 40, np.int8), 0.5, 8, stored=True)
    bias = np.zeros(1, "int32" if scale else "float32")
    table = "Conv2D" if kind == "CONV_2D" else "DepthwiseConv2D"
    inputs = [Tensor(np.ones((1, 1, 1, 1), dtype), scale), filters, bias]
    settings = options(table, strideW=1, strideH=1)
    assert_gives(Operator(kind, inputs, settings, [computed(dtype, scale)]), [20])


def test_a_detector_takes_uint8_inputs_with_their_zero_points():
    detector = [x for x in CASES if x.kind == "TFLite_Detection_PostProcess"][1]
    encodings, scores, anchors = detector.inputs
    # LiteRT does not order equal scores, so each of those that count is different.
    distinct = np.random.default_rng(0).permutation(160).astype(np.uint8).reshape(1, 40, 4) + 90
    inputs = [
        quantised(encodings, "uint8", 0.1, 130),
        replace(scores, array=distinct, scale=1 / 256),
        quantised(anchors, "uint8", 0.02),
    ]
    data, arrays = replace(detector, inputs=inputs).alone()
    results = reference.run(data, arrays)
    assert results[3].item() == 10
    for actual, expected in zip(results.values(), litert(data, arrays), strict=True):
        assert_matches(actual, expected)
