"""Rotary position embeddings, which turn pairs of features by an angle for each position."""

from tilert.dtypes import BOOL
from tilert.graph.core import Value
from tilert.lowering import compose
from tilert.lowering.functions import rounds_once, where
from tilert.lowering.padding import pad_axis
from tilert.ops.base import common_type, require


@rounds_once
def rotate(x: Value, cos: Value, sin: Value, *, interleaved: bool) -> Value:
    """Turns a pair of cells of the last axis for each cell of `cos` and `sin`, which broadcast.

    With two angles and the cells a b c d e, the pairs are (a, c) and (b, d), or (a, b) and (c, d)
    if they are `interleaved`. Either way e stays as it is.
    """
    common_type("f", x.spec, cos.spec, sin.spec)
    require(cos.shape == sin.shape, "its cosines and sines must have one shape")
    pairs, size = cos.shape[-1], x.shape[-1]
    require(2 * pairs <= size, f"a head of {size} cells does not have {pairs} pairs to rotate")
    fits = compose.stretches(cos, (*x.shape[:-1], pairs))
    require(fits, "it needs a position for each token")
    turned, rest = compose.split(x, [2 * pairs, -1], -1)
    if interleaved:
        parts = [_rotate_neighbours(turned, cos, sin)]
    else:
        real, imaginary = compose.split_evenly(turned, 2, -1)
        parts = [real * cos - imaginary * sin, imaginary * cos + real * sin]
    return compose.concat([*parts, rest] if rest.shape[-1] else parts, -1)


def _rotate_neighbours(x: Value, cos: Value, sin: Value) -> Value:
    """Finds each cell's partner in a shifted copy. An axis of pairs would leave lanes idle."""

    def doubled(angles: Value) -> Value:
        twice = compose.expand(compose.unsqueeze(angles, [-1]), (*angles.shape, 2))
        return compose.reshape(twice, (*angles.shape[:-1], x.shape[-1]))

    is_real = x.graph.constant([True, False] * cos.shape[-1], BOOL)
    turned = x * doubled(cos)
    return turned + where(is_real, -pad_axis(x, -1, -1, 1), pad_axis(x, -1, 1, -1)) * doubled(sin)
