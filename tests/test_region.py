import numpy as np
import pytest

from tilert.region import byte_bounds

MATRIX = np.zeros((3, 4), np.int16)


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        (MATRIX, (0, 24)),
        (MATRIX.T, (0, 24)),
        (MATRIX[1:, 1:3], (10, 22)),
        (MATRIX[::-1, 2::-2], (0, 22)),
        (MATRIX[1, 1, ...], (10, 12)),
        (np.broadcast_to(MATRIX[1], (5, 4)), (8, 16)),
        (MATRIX[:, :0], (0, 0)),
    ],
)
def test_byte_bounds_reach_from_the_lowest_cell_to_the_end_of_the_highest(view, expected):
    assert tuple(address - MATRIX.ctypes.data for address in byte_bounds(view)) == expected
