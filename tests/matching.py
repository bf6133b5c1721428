"""What it means for two results to agree."""

import numpy as np

from tilert.dtypes import kind


def assert_matches(actual, expected, tolerance=1e-4):
    """Floats differ by at most `tolerance` of the largest output, plus 1e-6; all else is exact."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if kind(expected.dtype) != "f":
        assert actual.tolist() == expected.tolist()
        return
    if expected.dtype.itemsize < 4:
        tolerance = max(tolerance, 2**-6)  # two steps of bfloat16
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest + 1e-6)


def assert_same_bits(actual, expected):
    """NaN payloads aside."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if kind(expected.dtype) == "f":
        np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
        numbers = ~np.isnan(expected)
        assert actual[numbers].tobytes() == expected[numbers].tobytes()
    else:
        assert actual.tolist() == expected.tolist()
