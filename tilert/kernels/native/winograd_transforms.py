"""The transforms of Winograd's minimal filtering, along one axis.

As in the literature, d is the input, g the filter and m their products. F(2, 3) gets two outputs
from four multiplications instead of six. For d = (1, 2, 3, 4) and the filter (2, 4, 6):

    divided     g, which is the filter over 2                       1   2  3
    inputs      d0 - d2, d1 + d2, d2 - d1, d1 - d3                 -2   5  1  -2
    filter      g0, g0 + g1 + g2, g0 - g1 + g2, g2                  1   6  2   3
    products    m                                                  -2  30  2  -6
    outputs     2 m0 + m1 + m2, m1 - m2 - 2 m3                     28  40

The direct sums are 2 + 8 + 18 = 28 and 4 + 12 + 24 = 40. A block of an image is transformed along
its columns and along its rows.

The literature has fractions in the filter's transform. Here they are one division beforehand, and
factors in the outputs' transform. What remains multiplies only by powers of two, which is exact. So
a filter has the same bits whether NumPy transforms it ahead of time, or a kernel as it goes.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilert.jit.values import Number

Transform = Callable[[Sequence[Number]], list[Number]]
"""Emits a linear map from one line of a block to one line of the result."""


class WinogradVariant(NamedTuple):
    """The transforms of the filter, the inputs and the outputs, for one size of block."""

    points: tuple[int, ...]
    """Where a filter's three taps, read as a polynomial, are evaluated.

    They are 0, then pairs of opposites. A last point, infinity, is implied.
    """
    divisor: int
    """What filters are divided by beforehand, once for each axis."""
    inputs: Transform
    outputs: Transform

    def taps(self, g: Sequence[Number]) -> list[Number]:
        """Emits the transform of three taps of a divided filter."""
        results = [g[0]]
        for point in self.points[1::2]:
            if point == 1:
                even = g[0] + g[2]
                results += [even + g[1], even - g[1]]
            else:
                even = g[2].fma(point**2, g[0])
                results += [g[1].fma(point, even), g[1].fma(-point, even)]
        return [*results, g[2]]


def _inputs_4(d: Sequence[Number]) -> list[Number]:
    a, b = d[2].fma(-4, d[4]), d[1].fma(-4, d[3])
    c, e = d[4] - d[2], d[3] - d[1]
    first, last = (d[0] - d[2]).fma(4, c), e.fma(-4, d[5] - d[3])
    return [first, a + b, a - b, e.fma(2, c), e.fma(-2, c), last]


def _outputs_4(m: Sequence[Number]) -> list[Number]:
    s, d, u, v = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [m[0].fma(-1.5, u.fma(-0.25, s)), v.fma(-0.5, d), s - u, m[5].fma(-6, v.fma(-2, d))]


WINOGRAD_VARIANTS = {
    2: WinogradVariant(
        (0, 1, -1),
        2,
        lambda d: [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]],
        lambda m: [m[0].fma(2, m[1] + m[2]), m[3].fma(-2, m[1] - m[2])],
    ),
    4: WinogradVariant((0, 1, -1, 2, -2), -6, _inputs_4, _outputs_4),
}
"""The variants, by the number of output pixels along a side of their block."""
