"""Writes a run in Chrome's trace event format, which Perfetto and chrome://tracing show."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from tilert.profile.accounts import TimedRun, stage_numbers, timings_by_worker
from tilert.runtime.executor import Timing
from tilert.scheduler.plan import Plan

Event = dict[str, Any]


def chrome_trace(run: TimedRun) -> dict[str, Any]:
    """The trace as JSON data, with a named thread for each worker and a bar for each tile."""
    threads: dict[str, int] = {}
    bars = []
    for number, segment in enumerate(run.segments):
        for name, timings in timings_by_worker(segment):
            where = {"pid": 0, "tid": threads.setdefault(name, len(threads))}
            bars += [bar | where for bar in _bars(segment.plan, number, timings, run.start)]
    titles = [
        {"ph": "M", "name": "thread_name", "pid": 0, "tid": thread, "args": {"name": name}}
        for name, thread in threads.items()
    ]
    return {"displayTimeUnit": "ms", "traceEvents": titles + bars}


def _bars(plan: Plan, segment: int, timings: list[Timing], origin: int) -> Iterator[Event]:
    """One event for each of a worker's tiles, timed in microseconds from `origin`."""
    jobs, stages = list(plan.numbered()), stage_numbers(plan)
    for tile, group in groupby(timings, key=lambda timing: timing.tile):
        calls = list(group)
        job, first, _ = jobs[calls[0].job]
        names = dict.fromkeys(name for call in job.calls for name in call.label.names)
        operator = job.calls[-1].label.op
        yield {
            "ph": "X",
            "name": " + ".join(names) or operator,
            "cat": operator,
            "ts": (calls[0].start - origin) / 1e3,
            "dur": (calls[-1].stop - calls[0].start) / 1e3,
            "args": {
                "segment": segment,
                "stage": stages[calls[0].job],
                "grid": job.grid,
                "tile": tile - first,
            },
        }
