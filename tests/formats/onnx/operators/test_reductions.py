import numpy as np
import pytest

from tests.formats.onnx.calls import Call, noise
from tests.matching import assert_matches
from tilert import ModelError
from tilert.formats.onnx.operators.reductions import REDUCTIONS


@pytest.mark.parametrize("op_type", REDUCTIONS)
@pytest.mark.parametrize("attributes", [{}, {"axes": [-1, 0], "keepdims": 0}, {"axes": [1]}])
def test_reductions_with_axes_as_attributes_match_onnx_runtime(op_type, attributes):
    Call(op_type, np.abs(noise(3, 4, 5)), opset=11, **attributes).assert_as_onnx_runtime()


@pytest.mark.parametrize("op_type", ["ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare"])
def test_integer_reductions_match_onnx_runtime(op_type):
    Call(op_type, (noise(6, 5) * 20).astype(np.int32), [1]).assert_as_onnx_runtime()


@pytest.mark.parametrize("op_type", REDUCTIONS)
def test_a_reduction_of_no_rows_is_empty(op_type):
    assert Call(op_type, noise(0, 3), [1]).run().shape == (0, 1)


@pytest.mark.parametrize("op_type", ["ReduceMax", "ReduceMin", "ReduceLogSumExp"])
@pytest.mark.parametrize("axis", [0, 1])
def test_nan_survives_a_reduction_wherever_it_stands(op_type, axis):
    x = noise(35, 35)
    np.fill_diagonal(x, np.nan)
    assert np.isnan(Call(op_type, x, [axis]).run()).all()


def test_log_sum_exp_neither_overflows_nor_loses_infinities():
    x = np.array([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0]], np.float32)
    expected = np.array([1000 + np.log(2), -np.inf, np.inf], np.float32)
    assert_matches(Call("ReduceLogSumExp", x, [1], keepdims=0).run(), expected)


def test_float16_squares_do_not_overflow():
    assert Call("ReduceL2", np.array([3000, 4000], np.float16)).run().tolist() == [5000]


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("attributes", [{}, {"axis": 0}, {"axis": -1}])
@pytest.mark.parametrize("opset", [11, 13])
def test_row_functions_follow_their_opset(op_type, attributes, opset):
    x = np.round(noise(3, 4, 5))  # with ties
    Call(op_type, x, opset=opset, **attributes).assert_as_onnx_runtime()
    for shape in ((0, 4, 5), (3, 4, 0)):
        assert Call(op_type, noise(*shape), opset=opset, **attributes).run().shape == shape


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (Call("ReduceSum", noise(2, 3), [2]), "out of range"),
        (Call("ArgMax", noise(0, 3)), "empty axis"),
        (Call("CumSum", noise(2, 3), [0, 1]), "one axis"),
    ],
)
def test_bad_nodes_are_refused(call, message):
    with pytest.raises(ModelError, match=message):
        call.run()
