from typing import get_args

import numpy as np
from hypothesis import strategies as st

from tests.problems import Problem, arrays, problems_for, shapes
from tests.problems.indexing import thinned
from tilert.dtypes import BOOL, FLOAT32
from tilert.kernels.instructions import Instruction
from tilert.kernels.native.attention import Zeroed
from tilert.ops.attention import Attention

LENGTHS = st.sampled_from([1, 2, 5, 17, 33, 70, 97, 200])
"""On both sides of the blocks of queries and of keys."""
DEPTHS = st.sampled_from([4, 19, 70])
"""Each makes another kernel, so they are few."""


@problems_for(Attention)
def attentions(draw):
    batch, queries, keys = draw(shapes(2, 2, max_size=2)), draw(LENGTHS), draw(LENGTHS)
    depth = draw(DEPTHS)
    matrices = (queries, depth), (keys, depth), (keys, {4: 70, 19: 4, 70: 19}[depth])
    inputs = [draw(arrays((*draw(thinned(batch)), *matrix))) for matrix in matrices]
    hidden = np.full((1, 1, 1, 1), draw(st.sampled_from([-np.inf, np.finfo(FLOAT32).min])), FLOAT32)
    match draw(st.sampled_from(["plain", "bias", "float16 bias", "mask", "causal"])):
        case "plain":
            steps = []
        case "bias":
            inputs += [draw(arrays(draw(thinned((*batch, queries, keys)))))]
            steps = [("add", (0, 1), FLOAT32)]
        case "float16 bias":
            inputs += [draw(arrays(draw(thinned((*batch, queries, keys))), "float16"))]
            steps = [("cast", (1,), FLOAT32), ("add", (0, 2), FLOAT32)]
        case "mask":
            inputs += [draw(arrays(draw(thinned((*batch, queries, keys))), bool)), hidden]
            steps = [("where", (1, 0, 2), FLOAT32)]
        case "causal":
            rows = np.arange(queries).reshape(1, 1, -1, 1) + draw(st.integers(-3, 100))
            inputs += [rows, np.arange(keys).reshape(1, 1, 1, -1), hidden]
            steps = [("less_equal", (2, 1), BOOL), ("where", (4, 0, 3), FLOAT32)]
    program = tuple(Instruction(*step) for step in steps)
    return Problem(Attention(program, draw(st.sampled_from(get_args(Zeroed)))), inputs)
