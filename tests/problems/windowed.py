from hypothesis import strategies as st

from tests.problems import Problem, arrays, channels, dtypes, problems_for
from tilert.kernels.window import Slide
from tilert.ops.windowed import Conv, Pool


@st.composite
def slides(draw, extent):
    """A window that fits, with padding that may be wider than the window itself."""
    slide = Slide(draw(st.integers(1, 4)), draw(st.integers(1, 3)), draw(st.integers(1, 2)))
    if draw(st.booleans()):
        return slide.same(extent)
    before, after = draw(st.integers(0, 3)), draw(st.integers(0, 3))
    return slide._replace(before=before, after=max(after, slide.span - extent - before))


@st.composite
def windows(draw):
    """A batch size, spatial sizes and a window over them."""
    rank = draw(st.sampled_from([2, 2, 1, 3]))
    sizes = tuple(draw(st.integers(1, {1: 150, 2: 14, 3: 5}[rank])) for _ in range(rank))
    return (draw(st.integers(1, 2)), *sizes), tuple(draw(slides(size)) for size in sizes)


@problems_for(Conv)
def convolutions(draw):
    pixels, window = draw(windows())
    groups, depth, width = draw(
        st.one_of(
            st.tuples(st.just(1), channels(), channels()),
            st.tuples(channels(), st.just(1), st.sampled_from([1, 1, 2, 3])),
            st.tuples(st.integers(2, 3), channels(), channels()),
        )
    )
    dtype = draw(dtypes("float32", "float64", "int32"))
    x = draw(arrays((*pixels, groups * depth), dtype))
    filters = draw(arrays((groups * width, *(slide.size for slide in window), depth), dtype))
    return Problem(Conv(window, groups), [x, filters])


@problems_for(Pool)
def pools(draw):
    pixels, window = draw(windows())
    kind = draw(st.sampled_from(["max", "sum", "average", "l2"]))
    counted = tuple((slide.before, draw(st.integers(0, slide.after))) for slide in window)
    dtype = draw(dtypes("float32", "uint8" if kind == "max" else "float64"))
    x = draw(arrays((*pixels, draw(channels())), dtype))
    return Problem(Pool(kind, window, draw(st.sampled_from([(), counted]))), [x])
