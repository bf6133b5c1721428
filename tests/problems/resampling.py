from math import prod
from typing import get_args

from hypothesis import strategies as st

from tests.problems import Problem, arrays, channels, dtypes, problems_for, shapes
from tests.problems.movers import TYPES
from tilert.kernels.sampling import Border, Extension, Interpolation, Line, Nearest, Rounding
from tilert.ops.resampling import DepthToSpace, Pad, Resample, SamplerTaps, SpaceToDepth


@st.composite
def samplers(draw, extent):
    kind = draw(st.sampled_from([Interpolation, Nearest, Extension]))
    if kind is Extension:
        before, after = draw(st.integers(0, 20)), draw(st.integers(0, 20))
        border = draw(st.sampled_from(get_args(Border)))
        return Extension(extent, before + extent + after, before, border)
    size = draw(st.one_of(st.just(2 * extent), st.integers(1, 40)))
    centred = Line(2.0 * extent, float(extent - size), 2.0 * size)
    backwards = Line(-centred.slope, centred.slope * (size - 1) + centred.offset, centred.divisor)
    corners = Line(extent - 1.0, 0.0, max(1.0, size - 1.0))
    line = draw(st.sampled_from([centred, corners, backwards]))
    if kind is Nearest:
        return Nearest(extent, size, line, draw(st.sampled_from(get_args(Rounding))))
    cubic = draw(st.sampled_from([None, -0.75, -0.5]))
    stretch = draw(st.sampled_from([1.0, max(1.0, extent / size)]))
    return Interpolation(extent, size, line, cubic, stretch, draw(st.booleans()))


@problems_for(Resample)
def resamplings(draw):
    shape = (*draw(shapes(max_rank=3)), draw(channels()))
    axis = draw(st.integers(0, len(shape) - 1))
    sampler = draw(samplers(shape[axis]))
    dtype = draw(TYPES if sampler.copies else dtypes("float64"))
    return Problem(Resample(axis, sampler), [draw(arrays(shape, dtype))])


@problems_for(SamplerTaps)
def tables_of_taps(draw):
    sampler = draw(samplers(draw(st.integers(1, 20))))
    return Problem(SamplerTaps(sampler, not sampler.copies and draw(st.booleans())), [])


@problems_for(Pad)
def paddings(draw):
    shape, dtype = draw(shapes(min_size=0)), draw(TYPES)
    widths = tuple((draw(st.integers(0, 3)), draw(st.integers(0, 3))) for _ in shape)
    return Problem(Pad(widths), [draw(arrays(shape, dtype)), draw(arrays((), dtype))])


@st.composite
def shuffles(draw):
    """A block and a channel order; the deep tensor's batch and pixels; the wide one's channels."""
    block = draw(shapes(min_rank=1, max_rank=3, max_size=3))
    pixels = draw(shapes(len(block) + 1, len(block) + 1, max_size=4))
    return block, draw(st.sampled_from(["DCR", "CRD"])), pixels, draw(channels())


@problems_for(DepthToSpace)
def spreadings(draw):
    block, order, pixels, depth = draw(shuffles())
    x = draw(arrays((*pixels, depth * prod(block)), draw(TYPES)))
    return Problem(DepthToSpace(block, order), [x])


@problems_for(SpaceToDepth)
def stackings(draw):
    block, order, pixels, depth = draw(shuffles())
    sizes = (size * factor for size, factor in zip(pixels, (1, *block), strict=True))
    return Problem(SpaceToDepth(block, order), [draw(arrays((*sizes, depth), draw(TYPES)))])
