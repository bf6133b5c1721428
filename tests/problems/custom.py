"""Custom operators."""

import numpy as np
from hypothesis import strategies as st

from tests.problems import Problem, arrays, dtypes, problems_for, shapes
from tilert.ops.base import TensorSpec
from tilert.ops.custom import Custom, PicklableFunction


@problems_for(Custom)
def maximum_filters(draw):
    shape = draw(shapes(min_rank=1))
    halo = tuple(draw(st.none() | st.integers(0, 2)) for _ in shape)
    x = draw(arrays(shape, draw(dtypes("int32", "float64"))))

    def dilate(tile):
        for axis, cells in enumerate(halo):
            reach = tile.shape[axis] if cells is None else cells
            near = np.arange(tile.shape[axis])[:, None] + np.arange(-reach, reach + 1)
            tile = tile.take(near, axis, mode="clip").max(axis + 1)
        return tile

    spec = TensorSpec(shape, x.dtype)
    return Problem(Custom(PicklableFunction(dilate, "dilate"), halo, (x.dtype,), spec), [x])
