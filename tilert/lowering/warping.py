"""Reading a tensor between its cells, at coordinates that a run computes."""

from typing import Literal

from tilert.dtypes import INT64
from tilert.graph.core import Value, elementwise
from tilert.lowering import compose
from tilert.lowering.functions import add_all
from tilert.lowering.indexing import take
from tilert.lowering.padding import pad

Mode = Literal["nearest", "linear", "cubic"]
Outside = Literal["zeros", "edge", "reflect", "symmetric"]

KEYS = -0.75
"""The parameter of the cubic filter, as in ONNX and PyTorch."""


def sample(x: Value, coordinates: dict[int, Value], mode: Mode, outside: Outside) -> Value:
    """As `take`, with coordinates of the type of `x`. The nearest of two cells is the even one.

    `outside` says how `x` continues beyond its edges.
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
    if mode == "nearest":
        return [(elementwise("round", at), None)]
    cell = elementwise("floor", at)
    past = at - cell
    short = 1 - past
    if mode == "linear":
        return [(cell, short), (cell + 1, past)]
    near = [((KEYS + 2) * d - (KEYS + 3)) * d * d + 1 for d in (past, short)]
    far = KEYS * past * short
    return [(cell - 1, far * short), (cell, near[0]), (cell + 1, near[1]), (cell + 2, far * past)]


def _index(cell: Value, extent: int, outside: Outside) -> Value:
    if outside == "zeros":
        cell = cell + 1
    elif outside != "edge":
        repeated = outside == "symmetric"
        period = max(1, 2 * (extent - 1 + repeated))
        phase = elementwise("mod", cell, period)
        cell = elementwise("minimum", phase, period - repeated - phase)
    # The second clip is for NaN, which becomes any integer.
    return compose.clip(compose.cast(compose.clip(cell, 0, extent), INT64), 0, extent - 1)
