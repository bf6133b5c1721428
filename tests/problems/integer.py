import numpy as np
from hypothesis import strategies as st

from tests.problems import Problem, arrays, channels, problems_for, shapes, stretchable
from tests.problems.windowed import convolutions
from tilert.ops.base import collapsed
from tilert.ops.blocks import RoundBlocks
from tilert.ops.integer import BYTES, IntegerProduct
from tilert.ops.matmul import MatMul

SPANS = st.sampled_from([255, 129, 128, 128])


@st.composite
def extreme_bytes(draw, shape, dtype, span=255):
    """Often only the two ends of a range, with which `pmaddubsw` would saturate."""
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    lowest = np.iinfo(dtype).min + draw(st.sampled_from([0, (256 - span) // 2, 255 - span]))
    choices = draw(st.sampled_from([[0, span], [0], [span], range(span + 1)]))
    return np.asarray(lowest + random.choice(choices, shape)).astype(dtype)


@problems_for(IntegerProduct)
def integer_products(draw):
    if draw(st.booleans()):
        problem = convolutions(draw)
        op, (x_shape, w_shape) = IntegerProduct(problem.op), (x.shape for x in problem.inputs)
    else:
        batch, rows = draw(shapes(max_rank=2, max_size=3)), draw(st.sampled_from([1, 1, 2, 7, 50]))
        op, depth = IntegerProduct(MatMul()), draw(st.one_of(channels(), st.just(1000)))
        x_shape, w_shape = (
            (*batch, rows, depth),
            (*draw(stretchable(batch)), depth, draw(channels())),
        )
    x_type, w_type = (draw(st.sampled_from(BYTES)) for _ in range(2))
    zeros = draw(
        st.sampled_from([(1,) * len(w_shape), collapsed(w_shape, op.summed_axes(len(w_shape)))])
    )
    x, w = draw(extreme_bytes(x_shape, x_type)), draw(extreme_bytes(w_shape, w_type, draw(SPANS)))
    x_zero, w_zero = (
        draw(st.one_of(st.just(np.zeros(shape, dtype)), extreme_bytes(shape, dtype)))
        for shape, dtype in (((), x_type), (zeros, w_type))
    )
    return Problem(op, [x, w, x_zero, w_zero])


@problems_for(RoundBlocks)
def rounded_blocks(draw):
    block = draw(st.sampled_from([16, 32, 128]))
    x = draw(arrays((*draw(shapes(max_rank=2)), block * draw(st.integers(1, 3)))))
    x.flat[:block] *= draw(st.sampled_from([1, 0, 1e-38, np.inf]))
    return Problem(RoundBlocks(x.ndim - 1, block), [x])
