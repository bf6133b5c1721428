"""Alternating rounds, so that a machine whose speed drifts treats all contenders alike."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter, process_time, sleep
from typing import TypeVar

Key = TypeVar("Key")
Sample = TypeVar("Sample")

TURN_SECONDS = 0.15
PAUSE_SECONDS = 0.02
MAX_PAUSES = 50


def alternate(
    turns: Mapping[Key, Callable[[], list[Sample]]], rounds: int
) -> dict[Key, list[Sample]]:
    """The samples of each contender. A different one opens each round."""
    keys = list(turns)
    samples: dict[Key, list[Sample]] = {key: [] for key in keys}
    for number in range(rounds):
        opener = number % len(keys)
        for key in keys[opener:] + keys[:opener]:
            samples[key] += turns[key]()
    return samples


def take_turn(measure: Callable[[], Sample]) -> list[Sample]:
    """Measures again and again. The first sample finds caches cold, and counts only if alone."""
    end, samples = perf_counter() + TURN_SECONDS, [measure()]
    while perf_counter() < end:
        samples.append(measure())
    pause()
    return samples[1:] or samples


def seconds(call: Callable[..., object], *arguments: object) -> float:
    start = perf_counter()
    call(*arguments)
    return perf_counter() - start


def pause() -> None:
    """Waits until this process is idle. Thread pools go on spinning after a call returns."""
    for _ in range(MAX_PAUSES):
        before = process_time()
        sleep(PAUSE_SECONDS)
        if process_time() - before < PAUSE_SECONDS / 10:
            return


@contextmanager
def on_cores(count: int) -> Iterator[None]:
    """Holds this thread, and all that it starts, to `count` cores, where the system can."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
