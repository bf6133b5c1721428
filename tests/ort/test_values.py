"""An OrtValue answers as ONNX Runtime's does, and shares memory where that does."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

from tests.ort.both import RELU, X, assert_same
from tilert import ort

QUESTIONS = (
    "shape data_type element_type device_name tensor_size_in_bytes has_value is_tensor "
    "is_sparse_tensor is_tensor_sequence __dlpack_device__"
)
MAKERS = {
    "floats": lambda value: value.ortvalue_from_numpy(X),
    "a scalar": lambda value: value.ortvalue_from_numpy(np.array(True)),
    "a shape": lambda value: value.ortvalue_from_shape_and_type([2, 0], np.int64, "cpu"),
    "bits": lambda value: value.ortvalue_from_numpy_with_onnx_type(
        np.uint16([1, 2]), TensorProto.BFLOAT16
    ),
    "dlpack": lambda value: value.from_dlpack(X),
    "a capsule": lambda value: value.from_dlpack(X.__dlpack__()),
}


@pytest.mark.parametrize("maker", MAKERS)
def test_a_value_describes_itself(maker):
    ours, theirs = (MAKERS[maker](module.OrtValue) for module in (ort, onnxruntime))
    for name in QUESTIONS.split():
        assert getattr(ours, name)() == getattr(theirs, name)(), name


def test_a_value_shares_an_array_and_is_updated_in_place():
    def run(module):
        x, make = X.copy(), module.OrtValue.ortvalue_from_numpy
        value, strided = make(x), make(np.arange(4, dtype=np.float32)[::2])
        assert value.data_ptr() == x.ctypes.data == np.from_dlpack(value).ctypes.data
        value.update_inplace(np.float32([5, 6]))
        return [x, np.asarray(value), strided.numpy()]

    assert_same(run)


def test_values_are_copied_only_into_their_own_type_and_size():
    source, target = (ort.OrtValue.ortvalue_from_numpy(x) for x in (X, np.zeros_like(X)))
    ort.copy_tensors([source], [target])
    assert target.numpy().tolist() == X.tolist()
    for wrong in X.astype(np.int32), np.tile(X, 2):
        with pytest.raises(RuntimeError, match="cannot take"):
            target.update_inplace(wrong)


def test_a_session_takes_and_gives_values():
    def run(module):
        session, feed = module.InferenceSession(RELU), {"x": module.OrtValue.ortvalue_from_numpy(X)}
        return [*session.run(None, feed), session.run_with_ort_values(["y"], feed)[0].numpy()]

    assert_same(run)


def test_the_cpu_is_the_same_device():
    ours, theirs = (module.OrtDevice.make("cpu", 0) for module in (ort, onnxruntime))
    for name in "device_id", "device_type", "device_vendor_id", "device_mem_type":
        assert getattr(ours, name)() == getattr(theirs, name)()
