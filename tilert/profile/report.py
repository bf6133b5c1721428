"""`Profile`, which `Session.profile` returns, and the timing of the runs that go into one."""

import json
import os
from collections.abc import Callable, Sequence
from html import escape
from numbers import Integral
from pathlib import Path
from time import perf_counter_ns
from typing import Any

from tilert.errors import InputError
from tilert.profile.accounts import Accounts, Cost, RowKey, TimedRun
from tilert.profile.table import table
from tilert.profile.trace import chrome_trace
from tilert.runtime.context import RunContext, TimedPlan
from tilert.storage.atomic import replacing

WARM_UP_RUNS = 1
"""How many runs are made first and left out of the figures. The first run compiles kernels, starts
workers and touches every page."""


class Profile:
    """Where a run's time goes. It prints as a table.

    Figures are means over the middle half of the runs, by total time. Unlike medians these add
    up, and unlike plain means they leave out a run that something else disturbed.
    """

    def __init__(self, runs: Sequence[TimedRun]) -> None:
        ranked = sorted(runs, key=lambda run: run.seconds)
        quarter = (len(runs) + 1) // 4
        self._runs = len(runs)
        self._median = ranked[(len(runs) - 1) // 2]
        self._accounts = Accounts.of(ranked[quarter : len(runs) - quarter])

    def to_json(self) -> str:
        """All that the table shows, as JSON text. Times are in seconds."""
        return json.dumps(self._record(), indent=2)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the median run as a Chrome trace, with a lane per worker and a bar per tile."""
        try:
            with replacing(Path(path)) as file:
                file.write(json.dumps(chrome_trace(self._median)).encode())
        except OSError as error:
            raise InputError(f'cannot write "{path}": {error.strerror}') from error

    def __repr__(self) -> str:
        return table(self._record())

    def _repr_html_(self) -> str:
        return f"<pre>{escape(repr(self))}</pre>"

    def _record(self) -> dict[str, Any]:
        """All the figures as plain data, from which both the JSON and the table are made."""
        accounts = self._accounts
        return {
            "runs": self._runs,
            "seconds": accounts.seconds,
            "kernels": self._median.segments[-1].plan.kernels,
            "nodes": [
                {"index": index, **_identity(key), **self._figures(cost)}
                for index, (key, cost) in enumerate(accounts.rows.items())
            ],
            "outside": [
                {"what": what, "seconds": seconds, "share": self._share(seconds)}
                for what, seconds in accounts.outside.items()
            ],
            "operators": [
                {"operator": operator, **self._figures(cost)}
                for operator, cost in accounts.by_operator().items()
            ],
            "workers": [
                {"name": name, "busy_seconds": busy, "waiting_seconds": accounts.seconds - busy}
                for name, busy in accounts.busy.items()
            ],
        }

    def _figures(self, cost: Cost) -> dict[str, float]:
        return {
            "seconds": cost.seconds,
            "share": self._share(cost.seconds),
            "flops": round(cost.flops),
            "flops_per_second": cost.flops / cost.seconds if cost.seconds else 0,
            "tiles": round(cost.tiles),
        }

    def _share(self, seconds: float) -> float:
        return seconds / self._accounts.seconds if self._accounts.seconds else 0


def measure(run: Callable[[RunContext], object], runs: int) -> Profile:
    """Warms up, then times `runs` calls of `run`."""
    if not isinstance(runs, Integral) or isinstance(runs, bool) or runs < 1:
        raise InputError(f"runs must be a whole number of at least 1, not {runs!r}")
    return Profile([_time_run(run) for _ in range(WARM_UP_RUNS + runs)][WARM_UP_RUNS:])


def _time_run(run: Callable[[RunContext], object]) -> TimedRun:
    segments: list[TimedPlan] = []
    start = perf_counter_ns()
    run(RunContext(timed_plans=segments))
    return TimedRun(start, segments, perf_counter_ns())


def _identity(key: RowKey) -> dict[str, Any]:
    """The fields of a node's record that say which node it is."""
    return {
        "names": key.label.names,
        "operator": key.label.op,
        "kernel": key.kernel,
        "inputs": key.label.inputs,
        "output": key.label.output,
        "detail": key.label.detail,
    }
