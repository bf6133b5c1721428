"""Finds where the cells of a result lie among those of its source, along each length."""

from collections.abc import Callable, Mapping
from fractions import Fraction
from math import ceil, floor

from tilert.errors import InputError, TilertError
from tilert.graph.core import Value
from tilert.kernels.sampling import Interpolation, Line, Nearest
from tilert.model.size_search import PROBE_STEPS
from tilert.ops.resampling import Resample
from tilert.storage.metadata import Grid

Grids = Mapping[str, Grid | None]
"""None stands for a result that is stretched over the source, as one of a fixed size is."""
MIN_CELLS = 16
"""A shorter result may come within a cell of some fraction of its source by chance."""


def measure(
    given: Mapping[str, int], made: Mapping[str, int], longer: Callable[[int], Mapping[str, int]]
) -> Grids:
    """The grid of a model's output along each length.

    `given` has the lengths of the input, `made` those of the output, and `longer` gives the latter
    for an input that is so many cells longer.

    Where a result is no multiple or fraction of its source, that tells a border from a scale. A
    U-Net without padding makes 388 cells of 572, and 1156 of 1340: it has a step of 1 from cell 92
    on. A signal is taken to lose its end, as it does to strides.
    """
    grids = {axis: _whole_ratio(given[axis], size) for axis, size in made.items()}
    for extra in PROBE_STEPS if None in grids.values() else ():
        try:
            further = longer(extra)
        except TilertError:
            continue
        for axis in [x for x in made if grids[x] is None and further.get(x, 0) > made[x]]:
            step = Fraction(extra, further[axis] - made[axis])
            border = (given[axis] - made[axis] * step) / 2
            is_kept = axis != "t" and abs(border) >= max(step, Fraction(1))
            grids[axis] = Grid(border if is_kept else Fraction(0), step)
        break
    return grids


def _whole_ratio(given: int, made: int) -> Grid | None:
    """The grid of a result that is n times as long as its source, or an nth of it, rounded."""
    if made % given == 0:
        return Grid(step=Fraction(given, made))
    step = round(given / made)
    is_fraction = step > 1 and made >= MIN_CELLS and abs(made * step - given) < step
    return Grid(step=Fraction(step)) if is_fraction else None


def spanning(given: int, made: int) -> Grid:
    """The grid of `made` cells that are stretched over `given` ones."""
    return Grid(step=Fraction(given, made))


def cells_under(grid: Grid, start: Fraction, stop: Fraction, size: int, axis: str) -> range:
    """Of a result's `size` cells, those over some part of the source's `start` to `stop`."""
    first, last = ((edge - grid.start) / grid.step for edge in (start, stop))
    if not (cells := range(max(floor(first), 0), min(ceil(last), size))):
        raise InputError(f"--window holds no cell of the result along {axis}")
    return cells


def resampled(x: Value, axis: int, size: int, grid: Grid | None, *, is_smooth: bool) -> Value:
    """A tensor on the source's cells, at the centres of the result's: linearly, or nearest."""
    extent = x.shape[axis]
    if grid == Grid() and extent == size:
        return x
    if grid is None:
        line = Line(2 * extent, extent - size, 2 * size)
    else:
        divisor = 2 * grid.step.denominator * grid.start.denominator
        line = Line(float(grid.step * divisor), float(grid.first_centre * divisor), float(divisor))
    if is_smooth:
        return x.graph.add(Resample(axis, Interpolation(extent, size, line)), x)
    return x.graph.add(Resample(axis, Nearest(extent, size, line, "round_prefer_ceil")), x)
