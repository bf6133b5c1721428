"""Interpolating a tensor between its cells, at coordinates that a run computes."""

from typing import Literal

from tilert.dtypes import INT64
from tilert.graph.core import Value, elementwise
from tilert.lowering import compose
from tilert.lowering.functions import add_all
from tilert.lowering.indexing import take
from tilert.lowering.padding import pad

Mode = Literal["nearest", "linear", "cubic"]
Outside = Literal["zeros", "edge", "reflect", "symmetric"]

CUBIC_A = -0.75
"""The coefficient "a" of Keys' cubic convolution filter has this value in ONNX and PyTorch."""


def sample(x: Value, coordinates: dict[int, Value], mode: Mode, outside: Outside) -> Value:
    """Reads `x` as `take` does, but at fractional coordinates, which count in cells.

    At a tie, the nearest cell is the even one. `outside` says how `x` continues beyond its edges.
    """
    if outside == "zeros":
        x = pad(x, [(1, 1) if axis in coordinates else (0, 0) for axis in range(x.rank)])
    taps = {
        axis: [(_index(cell, x.shape[axis], outside), weight) for cell, weight in _taps(at, mode)]
        for axis, at in coordinates.items()
    }

    def blend(chosen: dict[int, Value]) -> Value:
        axis = next((axis for axis in taps if axis not in chosen), None)
        if axis is None:
            return take(x, chosen)
        terms = [(blend(chosen | {axis: index}), weight) for index, weight in taps[axis]]
        return add_all([term if weight is None else term * weight for term, weight in terms])

    return blend({})


def _taps(at: Value, mode: Mode) -> list[tuple[Value, Value | None]]:
    """Lists the cells that are blended along one axis, each with its weight, or None for 1."""
    if mode == "nearest":
        return [(elementwise("round", at), None)]
    cell = elementwise("floor", at)
    # As in the usual formulas, t is the distance from the cell before and u that to the next.
    t = at - cell
    u = 1 - t
    if mode == "linear":
        return [(cell, u), (cell + 1, t)]
    near = [((CUBIC_A + 2) * d - (CUBIC_A + 3)) * d * d + 1 for d in (t, u)]
    far = CUBIC_A * t * u
    return [(cell - 1, far * u), (cell, near[0]), (cell + 1, near[1]), (cell + 2, far * t)]


def _index(cell: Value, extent: int, outside: Outside) -> Value:
    """Maps a cell's position, which may lie outside, to an int64 index below `extent`."""
    if outside == "zeros":
        cell = cell + 1
    elif outside != "edge":
        repeated = outside == "symmetric"
        period = max(1, 2 * (extent - 1 + repeated))
        phase = elementwise("mod", cell, period)
        cell = elementwise("minimum", phase, period - repeated - phase)
    # The second clip is for NaN, which becomes any integer.
    return compose.clip(compose.cast(compose.clip(cell, 0, extent), INT64), 0, extent - 1)
