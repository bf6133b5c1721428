import numpy as np
import pytest

import tilert
from tests.formats.onnx.calls import Call, Stored, counting, floats, ints

UNIQUE_TYPES = ["int64"] * 3


def test_top_k_keeps_equal_values_in_order_and_puts_nan_first():
    call = Call("TopK", floats(2, 5, np.nan, 2, 5), Stored(ints(4)), outputs=2)
    assert call.run("float32", "int64")[1].tolist() == [2, 1, 4, 0]


@pytest.mark.parametrize(
    ("x", "shape"),
    [
        (floats(0, 0), (1, 0)),
        (counting(0, 3), (2, 0)),
        (np.float32(1), (0, 1)),
        (floats(np.nan), (1, 1)),
    ],
    ids=str,
)
def test_nonzero_has_a_row_for_each_axis_and_a_column_for_each_cell(x, shape):
    assert Call("NonZero", x).run("int64").shape == shape


def test_a_condition_may_choose_nothing():
    assert Call("Compress", counting(2, 3), np.zeros(3, bool), axis=1).run().shape == (2, 0)


def test_unique_text_comes_in_the_order_of_first_occurrence():
    call = Call("Unique", np.array(["b", "a", "b", "", "a"], object), sorted=0, outputs=4)
    expected = [["b", "a", ""], [0, 1, 3], [0, 1, 0, 2, 1], [2, 2, 1]]
    model = call.model(object, *UNIQUE_TYPES)
    assert [y.tolist() for y in tilert.reference.run(model, call.inputs).values()] == expected
    with pytest.raises(tilert.UnsupportedError, match="strings"):
        tilert.Session(model).run(call.inputs)


@pytest.mark.parametrize("ascending", [0, 1])
def test_an_empty_tensor_has_no_unique_values(ascending):
    call = Call("Unique", floats(), sorted=ascending, outputs=4)
    assert [y.shape for y in call.run("float32", *UNIQUE_TYPES)] == [(0,)] * 4


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_matches_onnx_runtime(centred):
    random = np.random.default_rng(0)
    boxes, scores = random.random((2, 200, 4), np.float32), random.random((2, 3, 200), np.float32)
    bounds = map(Stored, (ints(2**62), floats(0.3), floats(0.2)))
    call = Call("NonMaxSuppression", boxes, scores, *bounds, center_point_box=centred)
    call.assert_as_onnx_runtime("int64")
