"""Random networks of the blocks that restoration and audio models have, at any size.

Each block maps a (1, height, width, channels) image to another, as an exporter would write it.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from hypothesis import strategies as st

from tilert.dtypes import FLOAT32
from tilert.graph.core import Graph, elementwise
from tilert.kernels.window import Slide
from tilert.lowering import compose, indexing, norms
from tilert.lowering.functions import accumulate, where
from tilert.lowering.recurrent import GruCell, recur
from tilert.ops.base import TensorSpec
from tilert.reference.interpreter import Interpreter

CHANNELS = 8
WINDOW = 4


def _weights(x, *shape):
    noise = np.random.default_rng(shape).standard_normal(shape)
    return x.graph.constant(noise / np.sqrt(np.prod(shape[1:])), FLOAT32)


def _linear(x, columns=CHANNELS):
    return compose.matmul(x, _weights(x, x.shape[-1], columns))


def _tokens(x):
    return compose.reshape(x, (1, -1, x.shape[-1]))


def _rolled(x, shift):
    for axis in (1, 2):
        parts = (compose.sliced(x, {axis: cut}) for cut in (slice(shift, None), slice(shift)))
        x = compose.concat(list(parts), axis)
    return x


def _windows(x):
    _, height, width, depth = x.shape
    split = compose.reshape(x, (height // WINDOW, WINDOW, width // WINDOW, WINDOW, depth))
    return compose.reshape(compose.move_axis(split, 1, 2), (-1, WINDOW**2, depth))


def _assigned(x, rows, columns, updates):
    """`x[:, rows, columns] = updates`, as a scatter over a grid of ranges."""
    shape = (1, len(rows), len(columns))
    grid = (
        indexing.positions(x.graph, shape, axis) * cells.step + cells.start
        for axis, cells in enumerate([range(1), rows, columns])
    )
    indices = compose.stack([compose.expand(cells, shape) for cells in grid], -1)
    return indexing.scatter_nd(x, indices, compose.expand(updates, (*shape, x.shape[-1])))


def conv(x):
    filters = _weights(x, CHANNELS, 3, 3, x.shape[-1])
    return elementwise("tanh", compose.conv(x, filters, (Slide(3, 1, 1, 1, 1),) * 2))


def feed_forward(x):
    tokens = _tokens(x)
    gate, wide = compose.split_evenly(_linear(norms.layer_norm(tokens, [-1], 1e-2)[0], 32), 2, -1)
    return compose.reshape(tokens + _linear(elementwise("logistic", gate) * wide), x.shape)


def window_attention(x, shift=0):
    _, height, width, _ = x.shape
    windows = _windows(_rolled(x, shift) if shift else x)
    heads = compose.reshape(_linear(windows, 3 * CHANNELS), (*windows.shape[:2], 3, 2, -1))
    q, k, v = compose.unstack(compose.transpose(heads, (2, 0, 3, 1, 4)), 0)
    scores = compose.matmul(q * 0.5, compose.move_axis(k, -1, -2)) + _weights(x, 2, 16, 16)
    if shift:
        regions = compose.zeros(x, (1, height, width, 1))
        for number, rows in enumerate([range(height - shift), range(height - shift, height)], 1):
            label = x.graph.constant(number, FLOAT32)
            regions = _assigned(regions, rows, range(width - shift), label)
        labels = compose.reshape(_windows(regions), (-1, 1, 1, WINDOW**2))
        is_near = elementwise("equal", labels, compose.move_axis(labels, -1, -2))
        scores = where(is_near, scores, -np.inf)
    mixed = compose.move_axis(compose.matmul(compose.softmax(scores, -1), v), 1, 2)
    split = compose.reshape(mixed, (height // WINDOW, width // WINDOW, WINDOW, WINDOW, CHANNELS))
    y = compose.reshape(compose.move_axis(split, 1, 2), x.shape)
    return x + (_rolled(y, -shift) if shift else y)


def reduced_attention(x):
    keys = _tokens(compose.pool(x, "max", (Slide(4, 4),) * 2))
    scores = compose.matmul(_linear(_tokens(x)), compose.move_axis(keys, -1, -2))
    return compose.reshape(compose.matmul(compose.softmax(scores, -1), keys), x.shape)


def channel_attention(x):
    rows = compose.reshape(compose.move_axis(x, -1, 1), (1, CHANNELS, -1))
    unit = rows / compose.expand(
        elementwise("sqrt", compose.reduce(rows * rows, "sum", [-1])), rows.shape
    )
    weights = compose.softmax(compose.matmul(unit, compose.move_axis(unit, -1, -2)), -1)
    planes = compose.reshape(compose.matmul(weights, rows), (1, CHANNELS, *x.shape[1:3]))
    return x + compose.move_axis(planes, 1, -1)


def recurrent(x, backward=False):
    """Down the rows, with a sequence for each column."""
    activations = [partial(elementwise, name) for name in ("logistic", "tanh")]
    cell = GruCell(_weights(x, CHANNELS, 24), _weights(x, 24), activations, True)
    state = compose.zeros(x, x.shape[2:])
    y = recur(cell, _linear(compose.squeeze(x, [0]), 24), [state], backward=backward)[0]
    return x + y


def cumulative_norm(x):
    tokens = _tokens(x)
    counts = indexing.positions(x.graph, tokens.shape, 1, FLOAT32) + 1
    means = accumulate(compose.reduce(tokens, "mean", [-1]), "sum", 1) / counts
    return compose.reshape(tokens - means, x.shape)


def skip_sum(x):
    """Blocks that widen and normalise, and each add a term to a running sum."""
    total = None
    for _ in range(3):
        wide = elementwise("tanh", _linear(x, 32))
        wide = wide - compose.reduce(wide, "mean", [1, 2])
        x, total = (
            x + _linear(wide),
            _linear(wide * wide) if total is None else total + _linear(wide * wide),
        )
    return x + total / 3


def assignment(x):
    _, height, width, _ = x.shape
    updates = compose.sliced(x, {1: slice(2, None), 2: slice(0, width - 2, 2)})
    return _assigned(x, range(1, height - 1), range(1, width - 1, 2), -updates)


def stretched(x):
    """The upper half, by nearest rows."""
    rows = indexing.arange(x.graph, x.shape[1], FLOAT32) * 0.5
    return x + indexing.gather(x, compose.cast(elementwise("floor", rows), np.dtype("i8")), 1)


def mirrored(x):
    return conv(x) + compose.sliced(conv(x), {1: slice(None, None, -1)})


BLOCKS = {
    block.__name__: block
    for block in (
        *(conv, feed_forward, window_attention, reduced_attention, channel_attention, recurrent),
        *(cumulative_norm, skip_sum, assignment, stretched, mirrored),
    )
} | {
    "shifted_attention": partial(window_attention, shift=WINDOW // 2),
    "backward": partial(recurrent, backward=True),
    "roll": partial(_rolled, shift=3),
}


@dataclass
class Architecture:
    blocks: list
    has_long_skip: bool = False

    def graph(self, height, width):
        """The sides are multiples of WINDOW."""
        graph = Graph()
        x = first = conv(graph.input("x", TensorSpec((1, height, width, 3), FLOAT32)))
        for name in self.blocks:
            x = BLOCKS[name](x)
        graph.outputs["y"] = _linear(x + first if self.has_long_skip else x, 3)
        return graph

    def problem(self, height, width):
        """Its graph, its inputs, and the reference's answer."""
        graph = self.graph(height, width)
        x = np.random.default_rng(0).standard_normal((1, height, width, 3), np.float32)
        return graph, [x], Interpreter([x]).evaluate(graph, [graph.outputs["y"]])[0]


def architectures(max_blocks=3):
    blocks = st.lists(st.sampled_from(list(BLOCKS)), min_size=1, max_size=max_blocks)
    return st.builds(Architecture, blocks, st.booleans())
