"""Divides what is missing of a resumable result into boxes, each of which runs as a plan.

Boxes are on the grid of chunks. Two workers that were killed in their columns may have left

    . . . .
    . . # #        . finished
    # # # #        # missing

which goes as one box of 2x4, or as boxes of 1x2 and 1x4 if that is estimated to be quicker.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tilert.ops.base import replace_at
from tilert.region import Array, Region, box_cells, whole_box

Seconds = Callable[[Region], float]
"""The time to plan and to compute a box."""

MAX_CUTS = 32
"""The most places along an axis at which a cut is tried. Each try searches all the chunks."""
MAX_HALVINGS = 6
"""How often a box may be halved. That leaves up to 64 parts, each of which must be planned."""
HALVING_COST = 1.06
"""A box is halved, so that a kill loses less, if that takes at most this many times as long."""


def covering(missing: Array, seconds: Seconds, within: Region | None = None) -> list[Region]:
    """Boxes that hold all missing chunks, and few finished ones."""
    box = _bounding(missing, whole_box(missing.shape) if within is None else within)
    if box is None:
        return []
    splits = ([_bounding(missing, x) for x in pair] for pair in _cuts(missing, box))
    best = min(splits, key=lambda pair: sum(box_cells(x) for x in pair if x), default=[])
    halves = [half for half in best if half]
    if halves and sum(map(seconds, halves)) < seconds(box):
        return [part for half in halves for part in covering(missing, seconds, half)]
    return [box]


def divided(box: Region, seconds: Seconds, halvings: int = MAX_HALVINGS) -> list[Region]:
    """A box in smaller ones, for a plan that writes only at its end, as a deep network's does."""
    middles = [(axis, (low + high) // 2) for axis, (low, high) in enumerate(box) if high > low + 1]
    options = (_halves(box, *middle) for middle in middles if halvings)
    best = min(options, key=lambda pair: sum(map(seconds, pair)), default=())
    if best and sum(map(seconds, best)) <= HALVING_COST * seconds(box):
        return [part for half in best for part in divided(half, seconds, halvings - 1)]
    return [box]


def _cuts(missing: Array, box: Region) -> Iterator[tuple[Region, Region]]:
    """The two sides of each place at which the pattern of missing chunks changes."""
    inside = _inside(missing, box)
    for axis, (low, _) in enumerate(box):
        changes = np.flatnonzero(_any_across(np.diff(inside, axis=axis), axis)).tolist()
        for change in changes[:: len(changes) // MAX_CUTS + 1]:
            yield _halves(box, axis, low + change + 1)


def _halves(box: Region, axis: int, edge: int) -> tuple[Region, Region]:
    low, high = box[axis]
    return replace_at(box, axis, (low, edge)), replace_at(box, axis, (edge, high))


def _bounding(missing: Array, box: Region) -> Region | None:
    if not (inside := _inside(missing, box)).any():
        return None
    used = (np.flatnonzero(_any_across(inside, axis)) + low for axis, (low, _) in enumerate(box))
    return tuple((int(cells[0]), int(cells[-1]) + 1) for cells in used)


def _inside(missing: Any, box: Region) -> Any:
    return missing[*(slice(*ends) for ends in box), ...]


def _any_across(cells: Array, axis: int) -> Any:
    return cells.any(tuple(other for other in range(cells.ndim) if other != axis))
