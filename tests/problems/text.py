import numpy as np
from hypothesis import strategies as st

from tests.problems import Problem, arrays, problems_for, shapes, stretchable
from tilert.dtypes import TEXT
from tilert.ops.text import LineUp, ReduceJoin, SameBytes

HEAP = 20


@problems_for(ReduceJoin)
def joins(draw):
    shape = draw(shapes(min_size=0, max_size=4))
    axes = draw(st.permutations(range(len(shape))))[: draw(st.integers(0, len(shape)))]
    op = ReduceJoin(tuple(axes), draw(st.sampled_from(["", "-", "é\0", b"\xff"])))
    return Problem(op, [np.asarray(draw(arrays(shape, TEXT)), TEXT)])


@problems_for(LineUp)
def line_ups(draw):
    separator, shape = draw(st.binary(max_size=3)), (draw(st.integers(0, 8)),)
    starts, lengths = (np.abs(draw(arrays(shape, "int64"))) for _ in range(2))
    ends = (lengths * (lengths % 3 > 0) + len(separator)).cumsum()
    op = LineUp(int(ends.max(initial=0)) + draw(st.integers(0, 3)), separator)
    return Problem(op, [draw(arrays((HEAP,), "uint8")), starts, ends])


@problems_for(SameBytes)
def comparisons(draw):
    shape = draw(shapes(max_rank=3))
    stretches = (np.abs(draw(arrays(draw(stretchable(shape)), "int64"))) for _ in range(3))
    heap = draw(arrays((HEAP,), "uint8")) // 8
    return Problem(SameBytes(), [heap, *map(np.asarray, stretches)])
