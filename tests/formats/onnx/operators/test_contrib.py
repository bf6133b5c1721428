"""The operators that ONNX Runtime's optimisers and quantisers write, against ONNX Runtime."""

import numpy as np
import pytest

import tilert
from tests.formats.onnx.calls import Call, noise, run_in_onnx_runtime
from tests.matching import assert_matches


def contrib(op_type, *operands, **attributes):
    return Call(f"com.microsoft::{op_type}", *operands, **attributes)


def counts(*rows):
    return np.array(rows, np.int32)


def scales(*shape):
    return np.asarray(np.abs(noise(*shape)) / 300 + 0.001, np.float32)


def op_type(call):
    return call.nodes[-1].op_type


X, ROW, OTHER_ROW = noise(2, 3, 8), noise(8), noise(8, seed=1)
IMAGE, FILTERS = noise(1, 3, 6, 5), noise(4, 3, 3, 3)
PROJECTION = X, noise(8, 24) / 3, noise(24)
KEYS, VALUES = noise(2, 5, 8), noise(2, 5, 12)
BYTES, WEIGHTS = noise(2, 3, 8, dtype="uint8"), noise(8, 24, dtype="uint8")
MIDDLE, ZEROS = np.uint8(120), noise(24, dtype="uint8")
MASK = counts([1, 1, 0], [0, 1, 1])

CALLS = [
    contrib("Gelu", X),
    contrib("BiasGelu", X, ROW),
    contrib("FastGelu", X, ROW),
    contrib("QuickGelu", X),
    contrib("FusedConv", IMAGE, FILTERS, activation="Relu", strides=[2, 1]),
    contrib("FusedConv", IMAGE, FILTERS, noise(4), noise(1, 4, 4, 3), activation="Tanh"),
    contrib("FusedConv", IMAGE, FILTERS, activation="Clip", activation_params=[-1.0, 2.0]),
    contrib("FusedConv", IMAGE, FILTERS, activation="HardSigmoid", activation_params=[0.1, 0.4]),
    contrib("FusedGemm", X[0], KEYS[0], transB=1, activation="LeakyRelu", activation_alpha=0.3),
    contrib("FusedMatMul", X, KEYS, transB=1, alpha=0.5),
    contrib("FusedMatMul", X, noise(2, 3, 4), transA=1, transBatchA=1, transBatchB=1),
    Call("SimplifiedLayerNormalization", X, ROW, outputs=2, epsilon=0.1),
    contrib("SkipLayerNormalization", X, noise(3, 8), ROW, OTHER_ROW, noise(8, seed=2)),
    contrib("SkipSimplifiedLayerNormalization", X, X * X, ROW, OTHER_ROW, epsilon=0.1),
    contrib("Attention", *PROJECTION, num_heads=2),
    contrib("Attention", *PROJECTION, counts(3, 1), num_heads=2, scale=0.2),
    contrib("Attention", *PROJECTION, counts(3, 2, 1, 0), num_heads=4),
    contrib("Attention", *PROJECTION, MASK, num_heads=2, mask_filter_value=-1.0),
    contrib("Attention", *PROJECTION, counts(*[np.tri(3)] * 2), num_heads=2),
    contrib("Attention", *PROJECTION, MASK, None, noise(1, 2, 3, 3), num_heads=2),
    contrib("Attention", *PROJECTION, num_heads=2, qkv_hidden_sizes=[6, 6, 12]),
    contrib(
        "Attention",
        *(*PROJECTION, None, noise(2, 2, 2, 5, 4)),
        num_heads=2,
        unidirectional=1,
        outputs=2,
    ),
    contrib("MultiHeadAttention", X, KEYS, VALUES, noise(28), counts(4, 2), num_heads=2),
    contrib("MultiHeadAttention", X, noise(2, 2, 5, 4), noise(2, 2, 5, 4, seed=1), num_heads=2),
    contrib(
        "MultiHeadAttention",
        *(X, -X, X * X, None, None, None, noise(2, 2, 5, 4), noise(2, 2, 5, 4, seed=1)),
        num_heads=2,
        unidirectional=1,
        outputs=3,
    ),
    contrib("DynamicQuantizeMatMul", X, WEIGHTS, scales(24), ZEROS, noise(24)),
]


@pytest.mark.parametrize("call", CALLS, ids=op_type)
def test_it_matches_onnx_runtime(call):
    call.assert_as_onnx_runtime()


@pytest.mark.parametrize(
    "call",
    [
        contrib("MatMulIntegerToFloat", BYTES, WEIGHTS, scales(), scales(24), MIDDLE, ZEROS),
        contrib(
            "QAttention",
            *(BYTES, WEIGHTS, noise(24), scales(), scales(24), MASK, MIDDLE, ZEROS),
            num_heads=2,
        ),
    ],
    ids=op_type,
)
def test_products_of_bytes_give_real_numbers(call):
    call.assert_as_onnx_runtime(np.float32)


@pytest.mark.parametrize("kind", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_a_skip_norm_also_gives_its_sum(kind):
    assert_matches(contrib(kind, X, X * X, ROW, outputs=4).run()[3], X + X * X)


@pytest.mark.parametrize(
    ("segments", "mask", "positions"),
    [(MASK, counts([1, 1, 1], [1, 0, 0]), None), (None, None, counts([4, 0, 2]))],
)
def test_embeddings_are_summed_and_normalised(segments, mask, positions):
    tables = noise(9, 8), noise(5, 8), None if segments is None else noise(2, 8)
    operands = counts([8, 0, 3], [1, 1, 5]), segments, *tables, ROW, OTHER_ROW, mask, positions
    call = contrib("EmbedLayerNormalization", *operands, outputs=3)
    call.assert_as_onnx_runtime(np.float32, np.int32, np.float32)


def test_embeddings_may_be_quantised():
    stored = [noise(*shape, dtype="uint8") for shape in ((9, 8), (5, 8), (2, 8), (8,), (8,))]
    parameters = [*scales(5), *noise(5, dtype="uint8")]
    words, mask = counts([8, 0, 3], [1, 1, 5]), counts([1, 1, 1], [1, 0, 0])
    call = contrib("QEmbedLayerNormalization", words, MASK, *stored, mask, *parameters, outputs=2)
    call.assert_as_onnx_runtime(np.float32, np.int32)


def test_a_hybrid_lstm_is_the_float_one_of_its_weights():
    w, r = noise(2, 8, 12, dtype="int8"), noise(2, 3, 12, dtype="int8")
    scale, zero = scales(2, 12), np.zeros((2, 12), np.int8)
    settings = {"hidden_size": 3, "direction": "bidirectional"}
    hybrid = contrib("DynamicQuantizeLSTM", X, w, r, *[None] * 5, *(scale, zero) * 2, **settings)
    real = Call("LSTM", X, *((q * scale[:, None]).swapaxes(1, 2) for q in (w, r)), **settings)
    assert_matches(hybrid.run(), run_in_onnx_runtime(real.model(), real.inputs)[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (contrib("FusedConv", IMAGE, FILTERS, activation="Cube"), "Cube"),
        (contrib("Attention", *PROJECTION, num_heads=2, do_rotary=1), "do_rotary"),
        (contrib("MultiHeadAttention", noise(2, 3, 2, 3, 4), num_heads=2), "packed"),
    ],
)
def test_other_forms_are_refused(call, message):
    with pytest.raises(tilert.UnsupportedError, match=message):
        call.run()
