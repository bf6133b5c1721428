import numpy as np
import pytest

import tilert
from tests.formats.onnx.models import parse
from tests.matching import assert_matches


def cumsum(dtype, exclusive=0, reverse=0):
    node = f"y = CumSum<exclusive = {exclusive}, reverse = {reverse}>(x, axis)"
    return parse(f"({dtype}[2, n] x) => ({dtype}[2, n] y) {{ {node} }}", axis=np.array(1))


@pytest.mark.parametrize("reverse", [0, 1])
@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("dtype", ["float", "int32"])
def test_a_long_running_sum_matches_the_reference(dtype, exclusive, reverse):
    model = cumsum(dtype, exclusive, reverse)
    x = np.random.default_rng(0).integers(-5, 9, (2, 20_001)).astype(f"{dtype[0]}4")
    actual = tilert.Session(model, workers=0, kernels="numpy", max_tile_elements=5000).run(x)["y"]
    assert_matches(actual, tilert.reference.run(model, x)["y"], 1e-7)


def test_a_running_sum_longer_than_the_limit_is_cut_along_its_axis():
    plan = tilert.Session(cumsum("float"), workers=2, memory_limit="32MiB").plan((2, 10**8))
    assert plan.peak_bytes <= 32 << 20
    assert plan.disk_bytes <= 32 << 20
