"""Each case of disputed.txt misses the suite's tolerance, so it is held to something else."""

import numpy as np
import pytest

from tests.formats.onnx import suite
from tests.formats.onnx.calls import run_in_onnx_runtime
from tests.releases import needs


def is_as_onnx_runtime(actual, case, inputs):
    (expected,) = run_in_onnx_runtime(case.model, inputs)
    np.testing.assert_allclose(actual, expected, rtol=case.rtol, atol=case.atol, strict=True)


def is_the_inverse_transform_in_float64(actual, case, inputs):
    pairs = inputs["x"].astype(np.float64)
    exact = np.fft.ifft(pairs[..., 0] + 1j * pairs[..., 1], axis=1)
    expected = np.stack([exact.real, exact.imag], -1).astype(np.float32)
    np.testing.assert_allclose(actual, expected, rtol=case.rtol, atol=case.atol, strict=True)


def is_the_input(actual, _, inputs):
    """Each row's largest number is 0 and its sum of exponentials rounds to 1, whose log is 0."""
    np.testing.assert_array_equal(actual, inputs["x"], strict=True)


def is_a_coin_for_each_cell(actual, case, inputs):
    """`operators/test_random.py` checks the chances."""
    ((_, (expected,)),) = case.data_sets
    assert (actual.shape, actual.dtype) == (inputs["x"].shape, expected.dtype)
    assert set(actual) <= {0, 1}


def is_dropped_or_scaled(actual, _, inputs):
    x, kept = inputs["x"], actual != 0
    np.testing.assert_allclose(actual, np.where(kept, x / (1 - inputs["r"]), 0), 1e-6, strict=True)
    assert 0 < kept.sum() < x.size


CHECKS = {
    "bernoulli": is_a_coin_for_each_cell,
    "training": is_dropped_or_scaled,
    "averagepool": is_as_onnx_runtime,
    "dft": is_the_inverse_transform_in_float64,
    "logsoftmax": is_the_input,
}
"""By the operator in a case's name."""


@pytest.mark.parametrize("name", suite.listed(suite.DISPUTED))
def test_a_disputed_case_gives_its_stated_value(name):
    needs(onnx=suite.LISTED_RELEASE, numpy="2.0")
    case, check = suite.cases()[name], CHECKS[name.split("_")[1]]
    ((arrays, _),) = case.data_sets
    ports = (port.name for port in case.model.graph.input)
    inputs = dict(zip(ports, map(suite.as_array, arrays), strict=True))
    for execute in suite.EXECUTORS.values():
        check(execute(case.model, inputs)[0], case, inputs)
