"""How benchmarks compare outputs."""

import numpy as np
import pytest

from bench.engines import difference

Y = np.float32([1, -4])


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        (np.float32([2, -4]), Y, 0.25),
        (np.float32([np.nan, -4]), Y, np.inf),
        (Y[None], Y, np.inf),
        (np.uint8([0]), np.uint8([51]), 0.2),
        (np.array(["a"]), np.array(["b"]), np.inf),
    ],
)
def test_the_worst_output_decides(actual, expected, error):
    assert difference([Y, actual], [Y, expected]) == error
