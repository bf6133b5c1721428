from fractions import Fraction
from math import floor

import numpy as np
import pytest

from tilert.storage.halving import halved


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", "u4", "i8", "u8"])
def test_the_mean_of_integers_is_exact_at_the_ends_of_their_range(dtype, is_masked):
    random, (low, high) = np.random.default_rng(0), (np.iinfo(dtype).min, np.iinfo(dtype).max)
    cells = random.choice(
        np.array([low, low, low + 1, 2, high - 1, high, high], dtype), (2, 31, 41)
    )
    is_valid = random.random(cells.shape) < (0.6 if is_masked else 1)
    means = halved(cells, 1, is_valid if is_masked else None)
    assert (means.shape, means.dtype) == ((2, 16, 21), dtype)
    for (plane, y, x), mean in np.ndenumerate(means):
        square = np.s_[plane, 2 * y : 2 * y + 2, 2 * x : 2 * x + 2]
        terms = cells[square][is_valid[square]].tolist() or [int(cells[square][0, 0])]
        assert int(mean) == floor(Fraction(sum(terms), len(terms)) + Fraction(1, 2))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_the_largest_floats_do_not_overflow_and_a_hidden_square_keeps_its_first_cell(dtype):
    top = np.finfo(dtype).max
    cells = np.array([[top, top, np.nan, 3, np.nan, np.nan]] * 2, dtype)
    np.testing.assert_array_equal(halved(cells, 0, ~np.isnan(cells)), [[top, 3, np.nan]])
