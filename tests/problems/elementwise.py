import numpy as np
from hypothesis import strategies as st

from tests.problems import Problem, arrays, channels, dtypes, problems_for, shapes, stretchable
from tilert.dtypes import kind
from tilert.kernels.numpy.elementwise import FUNCTIONS
from tilert.ops.base import TensorSpec
from tilert.ops.elementwise import Elementwise

TYPES = ["float32", "float64", "float16", "int8", "uint8", "int32", "int64", "bool"]


@st.composite
def calls(draw, name):
    function = FUNCTIONS[name]
    types = [option for option in TYPES if kind(np.dtype(option)) in function.kinds]
    dtype = draw(dtypes(*types) if "f" in function.kinds else st.sampled_from(types))
    shape = draw(shapes(max_rank=3)) + draw(st.one_of(st.just(()), st.tuples(channels())))
    inputs = [draw(arrays(draw(stretchable(shape)), dtype)) for _ in range(function.arity)]
    to = None
    if name == "where":
        inputs[0] = draw(arrays(inputs[0].shape, bool))
    if name in ("floor_divide", "mod", "fmod"):
        inputs[1][inputs[1] == 0] = 3
    if name in ("cast", "convert"):
        to = np.dtype(draw(st.sampled_from(TYPES)))
        if kind(to) == "u" and kind(inputs[0].dtype) == "f":
            inputs[0] = np.asarray(np.abs(inputs[0]))  # out of range, a cast is undefined
    specs = [TensorSpec(x.shape, x.dtype) for x in inputs]
    return Problem(Elementwise.call(name, *(x.dtype for x in specs), to=to), inputs)


@problems_for(Elementwise)
def functions(draw):
    return draw(calls(draw(st.sampled_from(sorted(FUNCTIONS)))))
