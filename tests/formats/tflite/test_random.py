"""TFLite's random operators have the shapes, types and distributions of LiteRT's."""

import numpy as np
import pytest
from scipy import stats

import tilert
from tests.formats.tflite.files import Operator, Tensor, computed, litert, options

SHAPE, LOGITS = Tensor(np.array([100, 80], "i4")), Tensor(np.array([[0, 1, -np.inf, 2]], "f"))
CASES = [
    ("RANDOM_UNIFORM", [SHAPE], "float32"),
    ("RANDOM_STANDARD_NORMAL", [SHAPE], "float32"),
    ("MULTINOMIAL", [LOGITS, 8000], "int64"),
]


def first_run(data, inputs):
    return tilert.Session(data, workers=0, kernels="numpy").run(inputs)[0]


@pytest.mark.parametrize(("kind", "inputs", "dtype"), CASES)
def test_a_seeded_operator_repeats_and_is_distributed_as_in_litert(kind, inputs, dtype):
    def model(**seeds):
        return Operator(kind, inputs, options("Random", **seeds), [computed(dtype)]).alone()

    seeded = model(seed=2**40, seed2=1)
    y, (expected,) = first_run(*seeded), litert(*seeded)
    assert (y.shape, y.dtype) == (expected.shape, expected.dtype)
    assert stats.ks_2samp(y.ravel(), expected.ravel(), method="asymp").pvalue > 1e-3
    assert np.array_equal(first_run(*seeded), y)
    assert not np.array_equal(first_run(*model(seed=2**40, seed2=2)), y)
    assert not np.array_equal(first_run(*model()), first_run(*model()))
