import numpy as np
import pytest

from tilert.prediction.percentiles import percentiles


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "f2", "u4", "i4", "f4", "f8", "i8"])
@pytest.mark.parametrize("count", [1, 2, 1001])
def test_percentiles_are_those_of_numpy_in_a_pass_for_each_16_bits(dtype, count):
    cells = np.random.default_rng(count).standard_normal((3, count)) * [[3], [100], [9000]]
    cells, passes = (cells if dtype[0] == "f" else cells.astype(int)).astype(dtype), []

    def values(channels):
        passes.append(channels)
        return ((n, run) for n in channels for run in np.array_split(cells[n], 3))

    for wanted in ((0, 100), (1, 99.8)):
        expected = np.percentile(cells.astype(np.float64), wanted, axis=1)
        np.testing.assert_allclose(percentiles(values, 3, cells.dtype, wanted), expected, 1e-12)
    assert len(passes) == 2 * max(cells.itemsize // 2, 1)
