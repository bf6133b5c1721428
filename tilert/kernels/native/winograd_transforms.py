"""The transforms of Winograd's minimal filtering, along one axis.

As in the literature, d is the input, g the filter and m their products. F(2, 3) gets two outputs
from four multiplications instead of six. For d = (1, 2, 3, 4) and g = (1, 2, 3):

    inputs      d0 - d2, d1 + d2, d2 - d1, d1 - d3                 -2   5  1  -2
    filter      g0, (g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2, g2      1   3  1   3
    products    m                                                  -2  15  1  -6
    outputs     m0 + m1 + m2, m1 - m2 - m3                         14  20

The direct sums are 1 + 4 + 9 = 14 and 2 + 6 + 12 = 20. A block of an image is transformed along its
columns and along its rows.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tilert.jit.values import Number
from tilert.region import Array

Transform = Callable[[Sequence[Number]], list[Number]]
"""Emits a linear map from one line of a block to one line of the result."""


class WinogradVariant(NamedTuple):
    """The transforms of the filter, the inputs and the outputs, for one size of block."""

    points: tuple[int, ...]
    """Where a filter's three taps, read as a polynomial, are evaluated.

    They are 0, then pairs of opposites. A last point, infinity, is implied.
    """
    scales: tuple[float, ...]
    """A factor for each point, which may be applied to either the filter or the inputs."""
    inputs: Transform
    outputs: Transform

    def filter_matrix(self) -> Array:
        """The matrix that transforms three taps ahead of time, with the scales included."""
        powers = [*([1, point, point**2] for point in self.points), [0, 0, 1]]
        return np.asarray(np.diag(self.scales) @ powers)

    def taps(self, g: Sequence[Number]) -> list[Number]:
        """Emits the transform of three taps without the scales, to go with `scaled_inputs`."""
        results = [g[0]]
        for point in self.points[1::2]:
            if point == 1:
                even = g[0] + g[2]
                results += [even + g[1], even - g[1]]
            else:
                even = g[2].fma(point**2, g[0])
                results += [g[1].fma(point, even), g[1].fma(-point, even)]
        return [*results, g[2]]

    def scaled_inputs(self, d: Sequence[Number]) -> list[Number]:
        """Emits the transform of the inputs, times the scales."""
        return [x * scale for x, scale in zip(self.inputs(d), self.scales, strict=True)]


def _inputs_4(d: Sequence[Number]) -> list[Number]:
    a, b = d[2].fma(-4, d[4]), d[1].fma(-4, d[3])
    c, e = d[4] - d[2], d[3] - d[1]
    first, last = (d[0] - d[2]).fma(4, c), e.fma(-4, d[5] - d[3])
    return [first, a + b, a - b, e.fma(2, c), e.fma(-2, c), last]


def _outputs_4(m: Sequence[Number]) -> list[Number]:
    s, d, u, v = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [m[0] + s + u, v.fma(2, d), u.fma(4, s), v.fma(8, d) + m[5]]


WINOGRAD_VARIANTS = {
    2: WinogradVariant(
        (0, 1, -1),
        (1, 1 / 2, 1 / 2, 1),
        lambda d: [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]],
        lambda m: [m[0] + m[1] + m[2], m[1] - m[2] - m[3]],
    ),
    4: WinogradVariant(
        (0, 1, -1, 2, -2), (1 / 4, -1 / 6, -1 / 6, 1 / 24, 1 / 24, 1), _inputs_4, _outputs_4
    ),
}
"""The variants, by the number of output pixels along a side of their block."""
