from hypothesis import strategies as st

from tests.problems import Problem, arrays, channels, dtypes, problems_for, shapes, stretchable
from tilert.ops.matmul import MatMul
from tilert.ops.reductions import Reduce, Softmax


def tensors():
    return st.tuples(shapes(max_rank=3), channels()).map(lambda parts: (*parts[0], parts[1]))


@problems_for(MatMul)
def matmuls(draw):
    batch, dtype = draw(shapes(max_rank=2, max_size=3)), draw(dtypes("float32", "float64", "int32"))
    rows, depth, columns = draw(channels()), draw(channels()), draw(channels())
    a = draw(arrays((*draw(stretchable(batch)), rows, depth), dtype))
    b = draw(arrays((*draw(stretchable(batch)), depth, columns), dtype))
    return Problem(MatMul(), [a, b])


@problems_for(Reduce)
def reductions(draw):
    shape = draw(tensors())
    axes = tuple(sorted(draw(st.sets(st.integers(0, len(shape) - 1), min_size=1))))
    reducer = draw(st.sampled_from(["sum", "mean", "prod", "max", "min"]))
    x = draw(arrays(shape, draw(dtypes("float64", "float16", "int64"))))
    return Problem(Reduce(reducer, axes), [x])


@problems_for(Softmax)
def softmaxes(draw):
    x = draw(arrays(draw(tensors()), draw(dtypes("float32", "float64", "float16"))))
    return Problem(Softmax(draw(st.integers(0, x.ndim - 1))), [x])
