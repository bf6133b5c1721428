import math

import numpy as np
import pytest

from tilert.kernels.numpy.erf import erf


def apply(x):
    out = np.empty_like(x)
    erf(x, out=out)
    return out


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_erf_is_within_three_units_in_the_last_place(dtype):
    x = np.concatenate([np.linspace(-7, 7, 100_003), np.geomspace(1e-30, 1, 100_000)]).astype(dtype)
    expected = np.array([math.erf(item) for item in x.tolist()], dtype)
    np.testing.assert_array_max_ulp(apply(x), expected, 3)


def test_erf_keeps_nan_and_the_sign_of_zero():
    y = apply(np.array([np.nan, np.inf, -np.inf, -0.0]))
    np.testing.assert_array_equal(y, [np.nan, 1, -1, 0])
    assert np.signbit(y[-1])


def test_a_scalar_gives_the_bits_of_the_same_cell_in_an_array():
    x = np.linspace(0, 0.02, 200, dtype=np.float32)
    together, alone = np.empty_like(x), np.empty_like(x)
    erf(x, out=together)
    for index in range(len(x)):
        erf(x[index, ...], out=alone[index, ...])
    assert alone.tobytes() == together.tobytes()
