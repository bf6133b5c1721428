import numpy as np
from hypothesis import strategies as st

from tests.problems import Problem, arrays, dtypes, problems_for, shapes
from tests.problems.windowed import windows
from tilert.ops.regions import RoiAlign
from tilert.ops.selection import Distinct, MaxPoolIndices, NonMaxSuppression, NonZero, TopK
from tilert.region import dense_strides


@st.composite
def with_ties(draw, shape):
    """Few different values, the awkward ones among them."""
    picks = draw(arrays(shape, "uint8"))
    dtype = draw(dtypes("float64", "float16", "int64", "uint64", "int8"))
    if dtype.kind == "f":
        return np.array([-np.inf, -2, -0.5, -0.0, 0, 0, 1, 3, np.inf, np.nan], dtype)[picks]
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array([low, low + 1, 0, 0, 1, 2, 3, high // 2, high - 1, high], dtype)[picks]


@problems_for(TopK)
def rankings(draw):
    shape = draw(shapes(min_rank=1, max_rank=3, max_size=20))
    axis = draw(st.integers(0, len(shape) - 1))
    op = TopK(axis, draw(st.integers(0, shape[axis])), draw(st.booleans()))
    return Problem(op, [draw(with_ties(shape))])


@problems_for(NonZero)
def searches(draw):
    mask = draw(arrays(draw(shapes()), "bool"))
    return Problem(NonZero(int(mask.sum())), [mask])


@problems_for(Distinct)
def groupings(draw):
    return Problem(
        Distinct(), [draw(with_ties((draw(st.integers(0, 40)), draw(st.integers(0, 3)))))]
    )


@problems_for(NonMaxSuppression)
def suppressions(draw):
    batch, classes, count = (*draw(shapes(2, 2, max_size=3)), draw(st.integers(0, 12)))
    boxes = draw(arrays((batch, count, 4), "uint8")).astype("float32")
    scores = draw(with_ties((batch, classes, count))).astype("float32")
    overlap, floor = draw(st.sampled_from([0, 0.2, 0.5])), draw(st.sampled_from([np.nan, 0, -1]))
    bounds = (np.array(bound, "float32") for bound in (overlap, floor))
    return Problem(NonMaxSuppression(draw(st.integers(0, 6))), [boxes, scores, *bounds])


@problems_for(MaxPoolIndices)
def located_maxima(draw):
    pixels, window = draw(windows())
    x = draw(with_ties((*pixels, draw(st.integers(1, 3)))))
    return Problem(MaxPoolIndices(window, dense_strides(pixels[1:])), [x])


@problems_for(RoiAlign)
def alignments(draw):
    x, count = draw(arrays(draw(shapes(4, 4)))), draw(st.integers(0, 3))
    boxes = draw(arrays((count, 4))) * 2 + np.float32([1, 1, 3, 3])
    if draw(st.booleans()):
        boxes += np.float32([-40, 0, 90, 0])
    kind, bins = draw(st.sampled_from(["average", "max"])), draw(shapes(2, 2, max_size=3))
    images = draw(arrays((count,), "int64")) % len(x)
    return Problem(RoiAlign(kind, bins, draw(st.integers(0, 2))), [x, boxes, images])
