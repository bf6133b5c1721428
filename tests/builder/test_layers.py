"""The builder's image operators mean what they do in NNAPI and TFLite."""

import numpy as np
import pytest
from PIL import Image

import tilert
from tests.running import built

X = np.arange(1, 10, dtype="float32").reshape(1, 3, 3, 1)
FILTER = np.float32([1, 2, 3, 4]).reshape(1, 2, 2, 1)


@pytest.mark.parametrize(
    ("extent", "size", "stride", "dilation", "same", "pads", "valid"),
    [
        (224, 3, 2, 1, 112, (0, 1), 111),
        (7, 3, 2, 1, 4, (1, 1), 3),
        (5, 4, 1, 1, 5, (1, 2), 2),
        (10, 3, 1, 2, 10, (2, 2), 6),
        (4, 1, 2, 1, 2, (0, 0), 2),
    ],
)
def test_same_padding_puts_the_odd_cell_at_the_end(
    extent, size, stride, dilation, same, pads, valid
):
    row, taps = np.arange(1.0, extent + 1), np.arange(1.0, size + 1)

    def convolve(g, x):
        settings = {"stride": (1, stride), "dilation": (1, dilation)}
        modes = "same", ((0, 0), pads), "valid"
        return [g.conv2d(x, taps.reshape(1, 1, -1, 1), padding=p, **settings) for p in modes]

    def by_hand(cells, count):
        return [cells[i * stride :: dilation][:size] @ taps for i in range(count)]

    results = built(convolve, row.astype("float32").reshape(1, 1, -1, 1))
    padded = by_hand(np.pad(row, pads), same)
    assert [y.ravel().tolist() for y in results] == [padded, padded, by_hand(row, valid)]


def test_a_depthwise_channel_reads_the_channel_that_it_multiplies():
    weights = np.float32([1, 2, 10, 20]).reshape(1, 1, 1, 4)
    y = built(lambda g, x: g.depthwise_conv2d(x, weights), np.float32([[[[3, 5]]]]))
    assert y.ravel().tolist() == [3, 6, 50, 100]


def test_a_group_reads_only_its_own_channels():
    weights = np.float32([1, 2, 10, 20]).reshape(2, 1, 1, 2)
    y = built(lambda g, x: g.conv2d(x, weights, groups=2), np.float32([[[[1, 2, 3, 4]]]]))
    assert y.ravel().tolist() == [5, 110]


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (None, [17, 1, 3, -11]),
        ("relu", [17, 1, 3, 0]),
        ("relu6", [6, 1, 3, 0]),
        ("relu1", [1, 1, 1, -1]),
    ],
)
def test_the_activation_follows_the_bias(activation, expected):
    settings = {"stride": 2, "padding": "same", "activation": activation}
    assert (
        built(lambda g, x: g.conv2d(x, FILTER, [-20], **settings), X).ravel().tolist() == expected
    )


@pytest.mark.parametrize(
    ("pool", "image", "expected"),
    [
        ("average_pool2d", X, [3, 4.5, 7.5, 9]),
        ("l2_pool2d", X, [3.3912, 4.7434, 7.5166, 9]),
        ("max_pool2d", -X, [-1, -3, -7, -9]),
    ],
)
def test_pools_ignore_padded_cells(pool, image, expected):
    y = built(lambda g, x: getattr(g, pool)(x, 2, padding="same"), image)
    np.testing.assert_allclose(y.ravel(), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("mode", "pillow"), [("nearest", Image.NEAREST), ("bilinear", Image.BILINEAR)]
)
def test_resizing_samples_pixel_centres_as_pillow_does(mode, pillow):
    y = built(lambda g, x: g.resize2d(x, (7, 5), mode=mode), X)
    expected = Image.fromarray(X[0, :, :, 0]).resize((5, 7), pillow)
    np.testing.assert_allclose(y[0, :, :, 0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda g, x: g.conv2d(x, np.ones((1, 2, 2, 3))), "channel"),
        (lambda g, x: g.conv2d(x, np.ones((2, 2))), "4 axes"),
        (lambda g, x: g.conv2d(x, FILTER, [1, 2]), "bias"),
        (lambda g, x: g.conv2d(x, FILTER, stride=0), "at least 1"),
        (lambda g, x: g.conv2d(x, FILTER, stride=1.5), "whole number"),
        (lambda g, x: g.conv2d(x, FILTER, padding="full"), "padding"),
        (lambda g, x: g.conv2d(x, FILTER, activation="swish"), "activation"),
        (lambda g, x: g.depthwise_conv2d(x, np.ones((2, 1, 1, 1))), "first axis"),
        (lambda g, x: g.max_pool2d(x, (1, 2, 3)), "pair"),
        (lambda g, x: g.max_pool2d(g.reshape(x, 9), 2), "batch, height"),
        (lambda g, x: g.resize2d(x, 4, mode="lanczos"), "mode"),
        (lambda g, x: g.resize2d(x, -4), "cannot make"),
    ],
)
def test_a_bad_layer_is_refused_where_it_is_added(add, message):
    g = tilert.Graph()
    with pytest.raises(tilert.ModelError, match=f"node .*{message}"):
        add(g, g.input("x", X.shape))


@pytest.mark.parametrize(
    "key",
    [1, -1, np.s_[:, 1:], np.s_[..., ::-2], np.s_[None, 0, ..., None, -3:9], np.s_[:0], ()],
    ids=str,
)
def test_basic_indexing_is_that_of_numpy(key):
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    np.testing.assert_array_equal(built(lambda g, x: x[key], x), x[key], strict=True)


@pytest.mark.parametrize("key", [2, (0, 0, 0), [0], True, (..., ...), np.s_[::0], 0.5], ids=str)
def test_any_other_index_is_refused(key):
    with pytest.raises(tilert.ModelError):
        tilert.Graph().input("x", (2, 3))[key]


def test_where_and_min_are_those_of_numpy():
    found = built(lambda g, x: g.where(x > 4, -1, x) - g.min(x, 2, keepdims=True), X)
    np.testing.assert_array_equal(found, np.where(X > 4, -1, X) - X.min(2, keepdims=True))
