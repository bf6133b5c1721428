import numpy as np
from hypothesis import strategies as st

from tests.problems import Problem, arrays, dtypes, problems_for, shapes
from tilert.ops.rows import ArgExtreme, Cumulative


@problems_for(ArgExtreme)
def extremes(draw):
    x = draw(arrays(draw(shapes(min_rank=1)), draw(dtypes("float16", "int8", "uint8", "bool"))))
    if x.dtype.kind == "f" and draw(st.booleans()):
        x[x > 1] = np.nan
    axis = draw(st.integers(0, x.ndim - 1))
    return Problem(ArgExtreme(axis, draw(st.booleans()), draw(st.booleans())), [x])


@problems_for(Cumulative)
def running_totals(draw):
    x = draw(arrays(draw(shapes(min_rank=1)), draw(dtypes("float64", "float16", "int32"))))
    reducer = draw(st.sampled_from(["sum", "prod", "logsumexp"][: 2 + (x.dtype.kind == "f")]))
    axis = draw(st.integers(0, x.ndim - 1))
    return Problem(Cumulative(axis, reducer, draw(st.booleans()), draw(st.booleans())), [x])
