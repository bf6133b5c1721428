"""Replays tile times through the pool's claim order and stage barriers."""

import heapq
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Overheads(NamedTuple):
    """In seconds."""

    run: float
    """To check the inputs, wake the first worker, and hear back."""
    worker: float
    """Workers are woken in turn, each this much later than the one before."""
    stage: float
    """From a stage's last tile until the workers see that the next may begin."""


def stage_times(
    stages: Iterable[Sequence[float]], workers: int, overheads: Overheads
) -> list[float]:
    """The wall time of each stage. Whichever worker is free first claims the next tile."""
    free = [number * overheads.worker for number in range(workers)]
    walls, opened = [], 0.0
    for tiles in stages:
        end = opened
        for tile in tiles:
            finish = max(free[0], opened) + tile
            heapq.heapreplace(free, finish)
            end = max(end, finish)
        walls.append(end + overheads.stage - opened)
        opened += walls[-1]
    return walls
