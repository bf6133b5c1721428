"""A product of constants does not depend on how BLAS rounds."""

import numpy as np
import pytest

from tests.matching import assert_matches, assert_same_bits
from tilert.kernels.numpy import portable


def product(a, b):
    out = np.empty((a @ b).shape, a.dtype)
    with np.errstate(all="ignore"):
        portable.matmul(a, b, out)
    return out


def in_order(a, b):
    terms = a.astype(float)[..., :, None, :] * b.astype(float).swapaxes(-1, -2)[..., None, :, :]
    sums = portable._ordered_sums(terms.reshape(-1, terms.shape[-1]))
    return (sums.astype(a.dtype) + 0).reshape(terms.shape[:-1])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("depth", [1, 7, 300])
def test_each_sum_is_the_ordered_one(dtype, depth):
    random = np.random.default_rng(depth)
    a, b = (random.standard_normal(x).astype(dtype) for x in ((2, 1, 30, depth), (3, depth, 20)))
    assert_same_bits(product(a, b), in_order(a, b))
    assert_matches(product(a, b), a @ b)


def test_sums_that_cancel_are_the_ordered_ones():
    random = np.random.default_rng(0)
    half = random.standard_normal((40, 50)) * 10.0 ** random.integers(-20, 20, (40, 50))
    a = np.hstack([half, random.standard_normal((40, 3)), -half]).astype(np.float32)
    b = np.ones((103, 9), np.float32)
    assert_same_bits(product(a, b), in_order(a, b))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_infinities_and_nan_reach_only_their_own_sums():
    a = np.array([[np.inf, 1], [np.nan, 1], [2, 3]], np.float32)
    expected = [[np.inf, np.nan], [np.nan, np.nan], [5, 3]]
    assert np.array_equal(product(a, np.float32([[1, 0], [1, 1]])), expected, equal_nan=True)


def test_blocks_do_not_change_a_sum(monkeypatch):
    a, b = np.random.default_rng(0).standard_normal((2, 70, 70), np.float32)
    monkeypatch.setattr(portable, "BLOCK_CELLS", 1)
    assert_same_bits(product(a, b), in_order(a, b))
