"""Random small networks, with branches, residuals and global operators."""

from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

import tilert
from tests.problems import arrays, channels


@dataclass
class Network:
    graph: tilert.Graph
    input: np.ndarray

    def __repr__(self):
        return self.graph.to_dot()


def _weights(draw, *shape):
    return draw(arrays(shape)) / np.float32(np.sqrt(np.prod(shape[1:])))


def _window(draw):
    return {"stride": draw(st.sampled_from([1, 1, 2, (1, 2)])), "padding": "same"}


def conv(draw, g, x, **window):
    size, width = draw(st.sampled_from([1, 3, 3, 2, 5])), draw(channels())
    window = window or _window(draw) | {"dilation": draw(st.sampled_from([1, 1, 1, 2]))}
    activation = draw(st.sampled_from([None, "relu", "relu6"]))
    filters = _weights(draw, width, size, size, x.shape[-1])
    return g.conv2d(x, filters, _weights(draw, width), activation=activation, **window)


def depthwise(draw, g, x):
    width = x.shape[-1] * draw(st.sampled_from([1, 1, 2]))
    return g.depthwise_conv2d(x, draw(arrays((1, 3, 3, width))) / 3, **_window(draw))


def pool(draw, g, x):
    method = draw(st.sampled_from([g.max_pool2d, g.average_pool2d, g.l2_pool2d]))
    return method(x, draw(st.integers(2, 3)), **_window(draw))


def batch_norm(draw, g, x):
    return conv(draw, g, x) * draw(arrays((1,))) + draw(arrays((1, 1, 1)))


def swish(draw, g, x):
    return x * g.logistic(x)


def residual(draw, g, x):
    depth = x.shape[-1]
    return g.tanh(x + g.conv2d(x, _weights(draw, depth, 3, 3, depth), padding="same"))


def branches(draw, g, x):
    parts = [x, *(conv(draw, g, x, padding="same") for _ in range(draw(st.integers(1, 2))))]
    return g.concat(draw(st.permutations(parts)), -1)


def split(draw, g, x):
    axis = draw(st.integers(1, 3))
    first, second = g.split(x, size_splits=[draw(st.integers(0, x.shape[axis])), -1], axis=axis)
    return g.concat([g.relu(second), first], axis)


def skip(draw, g, x):
    """A U: down, across, up again, and joined to what it started from."""
    low = conv(draw, g, g.max_pool2d(x, 2, padding="same"), padding="same")
    mode = draw(st.sampled_from(["nearest", "linear"]))
    return g.concat([g.resize2d(low, x.shape[1:3], mode=mode), x], -1)


def border(draw, g, x):
    mode = draw(st.sampled_from(["constant", "reflect", "edge"]))
    return g.pad(x, [(0, 0), (draw(st.integers(0, 2)), 1), (2, 0), (0, 0)], mode=mode)


def excite(draw, g, x):
    squeezed = g.mean(x, (1, 2), keepdims=True)
    return x * g.logistic(squeezed @ _weights(draw, x.shape[-1], x.shape[-1]))


def normalise(draw, g, x):
    return (x - g.mean(x, (1, 2), keepdims=True)) / (g.std(x, (1, 2), keepdims=True) + 1)


def transposed(draw, g, x):
    order = draw(st.permutations(range(4)))
    inner = g.softmax(g.transpose(x, order), draw(st.integers(0, 3)))
    return g.transpose(inner, np.argsort(order))


def flattened(draw, g, x):
    rows = g.reshape(x, (x.shape[0], -1, x.shape[-1]))
    return g.reshape(g.relu(rows @ _weights(draw, x.shape[-1], x.shape[-1])), x.shape)


LAYERS = [
    *(conv, conv, depthwise, pool, batch_norm, swish, residual, branches),
    *(split, skip, border, excite, normalise, transposed, flattened),
]


@st.composite
def networks(draw, max_side=14, max_layers=5, min_side=1):
    sides = st.integers(min_side, max_side)
    shape = (draw(st.sampled_from([1, 1, 2])), draw(sides), draw(sides), draw(channels()))
    g = tilert.Graph()
    x = g.input("x", shape)
    for layer in draw(st.lists(st.sampled_from(LAYERS), min_size=1, max_size=max_layers)):
        if draw(st.integers(0, 7)) == 7:
            g.output(x, f"{x.name} too")
        x = layer(draw, g, x)
    g.output(x, "y")
    return Network(g, draw(arrays(shape)))
