"""Functions on huge tensors trace without reading or building anything, and stay local."""

import numpy as np
import pytest

from tilert.dtypes import FLOAT32
from tilert.graph.core import Graph, ancestors
from tilert.kernels.window import Slide
from tilert.lowering import indexing, padding, resizing, upsampling
from tilert.ops.base import TensorSpec
from tilert.ops.movers import Slice
from tilert.ops.resampling import DepthToSpace
from tilert.ops.windowed import Conv

SIDE = 100_000


@pytest.fixture
def image():
    return Graph().input("x", TensorSpec((1, SIDE, SIDE, 4), FLOAT32))


def operators(y):
    return [value.op for value in ancestors([y]) if value.op and value.constant is None]


def rows_read(y, start, stop):
    """The rows of the input that some rows of `y` need, through each operator's first input."""
    box = tuple((start, stop) if axis == 1 else (0, size) for axis, size in enumerate(y.shape))
    while y.op:
        box = y.op.footprint(y.spec, *y.input_specs)[0].region(box, y.inputs[0].shape)
        y = y.inputs[0]
    return box[1]


def transposed(x, slide):
    filters = x.graph.constant(np.ones((3, slide.size, slide.size, 4), FLOAT32))
    return upsampling.conv_transpose(x, filters, (slide, slide))


@pytest.mark.parametrize(
    ("mode", "rows"),
    [("nearest", (500, 505)), ("linear", (499, 506)), ("cubic", (498, 507))],
)
def test_a_resize_reads_only_the_rows_under_its_filter(image, mode, rows):
    y = resizing.resize(image, {1: 2 * SIDE, 2: 2 * SIDE}, resizing.Method(mode))
    assert rows_read(y, 1000, 1010) == rows


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_padding_reads_only_the_rows_that_it_copies(image, mode):
    y = padding.pad(image, [(0, 0), (3, 3), (3, 3), (0, 0)], mode)
    assert rows_read(y, 1000, 1010) == (997, 1007)


def test_a_transposed_convolution_reads_only_the_rows_that_reach_its_output(image):
    assert rows_read(transposed(image, Slide(4, 2, 1, 1, 1)), 1000, 1010) == (499, 506)


def test_a_filter_as_large_as_its_stride_is_a_pointwise_convolution(image):
    y = transposed(image, Slide(2, 2))
    assert operators(y) == [Conv((Slide(), Slide())), DepthToSpace((2, 2))]


def test_evenly_spaced_indices_are_a_slice(image):
    y = indexing.gather(image, image.graph.constant([-2, 1, 0]), axis=-1)
    assert operators(y) == [Slice((range(1), range(SIDE), range(SIDE), range(2, -1, -1)))]


def test_a_long_range_is_left_to_the_tiles(image):
    assert indexing.arange(image.graph, SIDE * SIDE).constant is None
