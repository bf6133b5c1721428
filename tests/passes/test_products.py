"""A sum over a long axis stays accurate, has one set of bits, and needs little memory."""

import numpy as np
import pytest
from onnx import parser

import tilert
from tests.matching import assert_matches, assert_same_bits
from tilert.passes import products

rng = np.random.default_rng(0)


def gram(shape):
    g = tilert.Graph()
    x = g.input("x", shape)
    g.output(x @ g.transpose(x, (0, 2, 1)), "y")
    return g


@pytest.mark.parametrize("kernels", ["native", "numpy"])
@pytest.mark.parametrize("flat", [False, True])
def test_a_gram_matrix_over_millions_of_pixels_is_accurate(kernels, flat):
    x = np.full((1, 2, 1 << 22), 0.7, np.float32) if flat else rng.random((1, 2, 1 << 22), "f")
    exact = x[0].astype(float) @ x[0].astype(float).T
    y = tilert.Session(gram(x.shape), workers=0, kernels=kernels).run(x)[0]
    np.testing.assert_allclose(y[0], exact, rtol=1e-5)


@pytest.mark.parametrize("terms", [8193, 40_000, 100_003])
def test_every_cut_gives_the_same_bits(terms):
    x = rng.standard_normal((2, 5, terms), np.float32)
    results = []
    for settings in ({}, {"workers": 2}, {"max_tile_elements": 300}, {"memory_limit": "6MiB"}):
        with tilert.Session(gram(x.shape), **{"workers": 0, **settings}) as session:
            results.append(session.run(x)[0])
        assert_same_bits(results[-1], results[0])
    assert_matches(results[0], tilert.reference.run(gram(x.shape), x)[0], 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int32"])
@pytest.mark.parametrize(
    ("left", "right"),
    [((9001,), (9001,)), ((3, 1, 2, 9000), (2, 9000, 4)), ((2, 9001), (3, 9001, 1))],
)
def test_batches_broadcast_and_types_are_kept(left, right, dtype):
    a, b = (rng.integers(-3, 4, shape).astype(dtype) for shape in (left, right))
    g = tilert.Graph()
    g.output(g.input("a", left, dtype) @ b, "y")
    expected = (a.astype(float) @ b.astype(float)).astype(dtype)
    np.testing.assert_array_equal(tilert.Session(g, workers=0).run(a)[0], expected, strict=True)


def test_attention_over_channels_stores_no_whole_tensor():
    g = tilert.Graph()
    features = g.conv2d(g.input("x", (1, 4096, 4096, 3)), np.ones((16, 3, 3, 3)), padding="same")
    pixels = g.reshape(features, (-1, 16))
    g.output(g.transpose(pixels, (1, 0)) @ pixels, "y")
    plan = tilert.Session(g, workers=2, memory_limit="256MiB").plan()
    assert plan.disk_bytes == 0


@pytest.mark.parametrize(
    ("shape", "filters", "attributes"),
    [
        ((1, 2, 90), (3, 2, 70), "pads=[60,9], strides=[3]"),
        ((2, 4, 50), (6, 2, 40), "pads=[20,39], dilations=[2], group=2"),
        ((1, 3, 12, 9), (2, 3, 12, 9), "group=1"),
        ((1, 90, 4, 4), (2, 90, 2, 2), "pads=[1,0,0,1]"),
    ],
)
def test_a_long_convolution_in_parts_is_the_whole(shape, filters, attributes, monkeypatch):
    monkeypatch.setattr(products, "LONG_CONVOLUTION", 50)
    monkeypatch.setattr(products, "LONG_PRODUCT", 30)
    signature = f"(float{list(shape)} x, float{list(filters)} w) => (float[] y)"
    header = '<ir_version: 9, opset_import: ["": 19]>'
    model = parser.parse_model(f"{header} g {signature} {{ y = Conv<{attributes}>(x, w) }}")
    inputs = tuple(rng.standard_normal(size, np.float32) for size in (shape, filters))
    session = tilert.Session(model, workers=0)
    assert sum(call.label.op == "Conv" for call in session.plan().calls()) > 2
    assert_matches(session.run(inputs)[0], tilert.reference.run(model, inputs)[0], 1e-6)
