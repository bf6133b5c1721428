import tracemalloc

import numpy as np
import pytest

from tests.problems import Problem
from tilert.kernels.window import Slide
from tilert.ops.base import TensorSpec
from tilert.ops.windowed import Conv, Pool

ATROUS = (Slide(3, 1, 36, 36, 36),) * 2


@pytest.mark.parametrize(
    ("op", "filters"),
    [
        (Conv(ATROUS), [(8, 3, 3, 32)]),
        (Conv(ATROUS, 32), [(32, 3, 3, 1)]),
        (Pool("max", ATROUS), []),
    ],
)
def test_temporaries_count_padding_that_is_wider_than_the_image(op, filters):
    arrays = [np.ones(shape, np.float32) for shape in [(1, 16, 16, 32), *filters]]
    specs = [TensorSpec(x.shape, x.dtype) for x in arrays]
    tracemalloc.start()
    try:
        out = Problem(op, arrays).computed()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak - out.nbytes <= op.temporaries(op.infer(*specs), *specs)
