from typing import get_args

import numpy as np
from hypothesis import strategies as st

from tests.problems import Problem, channels, dtypes, problems_for, shapes
from tilert.kernels.philox import Distribution
from tilert.ops.base import TensorSpec
from tilert.ops.random import Random

WORDS = st.integers(-(2**63), 2**63 - 1)


@problems_for(Random)
def random_numbers(draw):
    spec = TensorSpec(
        (*draw(shapes(min_rank=2, max_rank=2)), draw(channels())), draw(dtypes("float64"))
    )
    distribution = draw(st.sampled_from(get_args(Distribution)))
    op = Random(spec, distribution, draw(WORDS), draw(st.none() | WORDS))
    return Problem(op, [np.array([draw(WORDS), draw(WORDS)], np.int64)])
