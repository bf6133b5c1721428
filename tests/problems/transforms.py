import numpy as np
from hypothesis import strategies as st

from tests.problems import Problem, arrays, dtypes, problems_for, shapes
from tilert.ops.base import replace_at
from tilert.ops.reinterpret import Reinterpret
from tilert.ops.transforms import Determinant, Fourier


@problems_for(Fourier)
def fourier_transforms(draw):
    shape, inverse, one_sided = draw(shapes(1, 3)), draw(st.booleans()), draw(st.booleans())
    axis, parts = draw(st.integers(0, len(shape) - 1)), draw(st.integers(1, 2))
    shape = replace_at(shape, axis, draw(st.integers(1, 20)))
    parts = 1 if one_sided and not inverse else parts
    x = draw(arrays((*shape, parts), draw(dtypes("float64", "float16"))))
    return Problem(Fourier(axis, draw(st.integers(1, 20)), inverse, one_sided), [x])


@problems_for(Determinant)
def determinants(draw):
    size = draw(st.integers(1, 6))
    x = draw(arrays((*draw(shapes(max_rank=2)), size, size), draw(dtypes("float64", "float16"))))
    return Problem(Determinant(), [x])


@problems_for(Reinterpret)
def reinterpretations(draw):
    pairs = [("float32", "int32"), ("float16", "uint16"), ("int8", "uint8"), ("uint64", "float64")]
    source, target = map(np.dtype, draw(st.sampled_from(pairs)))
    return Problem(Reinterpret(source, target), [draw(arrays(draw(shapes()), source))])
