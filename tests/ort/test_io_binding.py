"""Bound inputs are read, and bound outputs written, in the caller's own memory."""

import numpy as np
import pytest
from onnx import TensorProto

import tilert
from tests.matching import assert_matches
from tests.ort.both import RELU, X, assert_same, onnx_bytes
from tilert import ort

TWO = onnx_bytes(
    "(float[n, m] x) => (float[n, m] y, float[m, n] t) { y = Neg(x) t = Transpose(x) }"
)


def place(array, element_type=None):
    return "cpu", 0, element_type or array.dtype, array.shape, array.ctypes.data


@pytest.mark.parametrize("element_type", [np.float32, TensorProto.FLOAT])
def test_addresses_are_read_and_written_at_every_run(element_type):
    def run(module):
        session, x, y, seen = module.InferenceSession(RELU), X.copy(), np.zeros_like(X), []
        binding = module.IOBinding(session)
        binding.bind_input("x", *place(x, element_type))
        binding.bind_output("y", *place(y, element_type))
        for _ in range(2):
            session.run_with_iobinding(binding)
            seen += [y.copy(), *binding.copy_outputs_to_cpu()]
            x *= -3
        assert binding.get_outputs()[0].data_ptr() == y.ctypes.data
        return seen

    assert_same(run)


def test_outputs_come_in_the_order_of_binding_with_or_without_a_buffer():
    def run(module):
        session = module.InferenceSession(TWO)
        binding, y = session.io_binding(), module.OrtValue.ortvalue_from_shape_and_type([1, 2], 1)
        binding.bind_ortvalue_input("x", module.OrtValue.ortvalue_from_numpy(X))
        binding.bind_output("t")
        binding.bind_ortvalue_output("y", y)
        assert [value.has_value() for value in binding.get_outputs()] == [False, True]
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        first = binding.copy_outputs_to_cpu()
        binding.clear_binding_outputs()
        binding.bind_cpu_input("x", X.T.copy())
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        return [*first, y.numpy(), *binding.copy_outputs_to_cpu()]

    assert_same(run)


@pytest.mark.parametrize("shift", [0, 5, -5])
def test_an_output_may_share_memory_with_an_input(shift):
    memory = np.arange(80, dtype=np.float32)
    x, t = memory[8:72].reshape(8, 8), memory[8 + shift : 72 + shift].reshape(8, 8)
    before, y, session = x.copy(), np.empty_like(x), ort.InferenceSession(TWO)
    binding = session.io_binding()
    binding.bind_input("x", *place(x))
    binding.bind_output("t", *place(t))
    binding.bind_output("y", *place(y))
    session.run_with_iobinding(binding)
    assert_matches(t, before.T)
    assert_matches(y, -before)


def test_a_shared_buffer_of_another_shape_is_refused_and_left_as_it_was():
    session, x = ort.InferenceSession(TWO), X.copy()
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", *place(x))
    binding.bind_output("t", *place(np.ravel(x)))
    with pytest.raises(RuntimeError, match=r'"t" is float32 \(2, 1\), but its buffer'):
        session.run_with_iobinding(binding)
    assert_matches(x, X)


def test_only_an_empty_tensor_may_have_no_address():
    session = ort.InferenceSession(RELU)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, (0, 2), 0)
    binding.bind_output("y", "cpu", 0, np.float32, (0, 2), 0)
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].shape() == [0, 2]
    with pytest.raises(tilert.InputError, match="8 bytes, but the address 0"):
        binding.bind_input("x", "cpu", 0, np.float32, (1, 2), 0)


def test_what_cannot_be_a_buffer_is_refused():
    binding = ort.InferenceSession(RELU).io_binding()
    with pytest.raises(tilert.UnsupportedError, match="no device 'cuda'"):
        binding.bind_input("x", "cuda", *place(X)[1:])
    with pytest.raises(tilert.InputError, match="not a type of numbers"):
        binding.bind_input("x", *place(X, object))
    with pytest.raises(ValueError, match="needs an element_type and a shape"):
        binding.bind_output("y", buffer_ptr=X.ctypes.data)
    with pytest.raises(ValueError, match="another session"):
        ort.InferenceSession(RELU).run_with_iobinding(binding)
