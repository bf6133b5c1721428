"""Edges of operators at which ONNX's text is silent, or models rely on ONNX Runtime's reading."""

import numpy as np
import pytest
from ml_dtypes import int4

from tests.formats.onnx.calls import Call, Stored, counting, floats, ints, noise


def stored(*values):
    return Stored(ints(*values))


def scales(*values):
    return Stored(floats(1, 1, *values))


IMAGE = noise(1, 1, 3, 22)

EDGES = {
    "a slice back to the largest int64": Call(
        "Slice", counting(6), *map(stored, [-1, 2**63 - 1, 0, -1])
    ),
    "a slice back to the largest int32": Call(
        "Slice", counting(6), *map(stored, [4, 2**31 - 1, 0, -2])
    ),
    "a slice back to another large end": Call(
        "Slice", counting(6), *map(stored, [4, 2**31, 0, -1])
    ),
    "squeezing no axes": Call("Squeeze", counting(1, 3, 1), stored()),
    "squeezing an axis twice": Call("Squeeze", counting(1, 3, 1), stored(0, -3)),
    "a scale just short of a size": Call("Resize", IMAGE, None, scales(1, 26 / 22), mode="linear"),
    "an old scale just short of a size": Call("Upsample", IMAGE, scales(1, 26 / 22), opset=9),
    "a scale that changes no size": Call("Resize", IMAGE, None, scales(1, 1.03), mode="linear"),
    "an old scale that changes no size": Call(
        "Resize", IMAGE, scales(1, 1.03), mode="linear", opset=10
    ),
    "a scale that changes one size": Call("Resize", IMAGE, None, scales(2, 1.03), mode="linear"),
    "antialiasing that changes one size": Call(
        "Resize", IMAGE, None, scales(2, 1.03), mode="linear", antialias=1
    ),
    "the mean of no floats": Call("ReduceMean", counting(0, 2), stored(0)),
    "the mean of no integers": Call("ReduceMean", np.zeros((0, 2), np.int32), stored(0)),
    "a condition that is too long": Call("Compress", counting(3), np.array([1, 0, 1, 1], bool)),
    "a grid of one row": Call("AffineGrid", noise(1, 2, 3), stored(1, 1, 1, 3), align_corners=1),
}


@pytest.mark.parametrize("edge", EDGES)
def test_an_edge_is_read_as_onnx_runtime_reads_it(edge):
    EDGES[edge].assert_as_onnx_runtime()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_missing_bound_of_clip_is_the_last_finite_number(dtype):
    x, zero = np.array([-np.inf, 1, np.inf], dtype), Stored(np.zeros((), dtype))
    largest = np.finfo(dtype).max
    assert Call("Clip", x, zero).run().tolist() == [0, 1, largest]
    assert Call("Clip", x, None, zero).run().tolist() == [-largest, 0, 0]


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_quantising_to_64_bits_saturates_and_does_not_wrap(dtype):
    zero = Stored(np.zeros((), dtype))
    low, high = Call("QuantizeLinear", floats(-1e30, 1e30), Stored(np.float32(1)), zero).run()
    assert low == np.iinfo(dtype).min
    assert high == pytest.approx(np.iinfo(dtype).max, rel=1e-15)


def test_4_bit_integers_serve_as_indices_and_as_scattered_values():
    first, boxes = np.zeros(1, int4), floats(0, 0, 2, 2)[None]
    pooled = (Call("RoiAlign", IMAGE, boxes, Stored(x)).run() for x in (first, ints(0)))
    assert np.array_equal(*pooled)
    cells, updates = np.array([1, 5], int4), np.array([3, 2], int4)
    largest = Call("ScatterElements", cells, stored(0, 1), updates, reduction="max").run()
    assert largest.astype(int).tolist() == [3, 5]
