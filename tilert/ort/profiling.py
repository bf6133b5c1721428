"""Records a session's runs for `enable_profiling`, as a list of events in Chrome's trace format.

There is a "Session" event for the loading and for each run, and a "Node" event for each tile.
"""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from pathlib import Path
from typing import Any

from tilert.errors import InputError
from tilert.ort.environment import CPU
from tilert.ort.exceptions import Fail, also
from tilert.profile.accounts import TimedRun
from tilert.profile.trace import Event, chrome_trace
from tilert.runtime.context import RunContext, TimedPlan
from tilert.runtime.ports import Input
from tilert.session import Session

MAX_EVENTS = 1_000_000
"""Runs are no longer recorded once there are this many events, since all are held in memory."""

_timed_plans: ContextVar[list[TimedPlan] | None] = ContextVar("timed_plans", default=None)


class TimedSession(Session):
    """A Session that times the kernel calls of the runs that a Profiler records."""

    def _run_segments(
        self,
        values: list[Input],
        names: tuple[str, ...],
        context: RunContext,
        *others: Any,
        **keywords: Any,
    ) -> dict[str, Any]:
        if not self._model.options.stand_in:  # A timed run would return what dummy nodes give.
            context.timed_plans = _timed_plans.get()
        return super()._run_segments(values, names, context, *others, **keywords)


class Profiler:
    def __init__(self, prefix: str) -> None:
        """The clock starts now. The file's name is `prefix` and the time."""
        self.start_ns, self._origin = time.time_ns(), time.perf_counter_ns()
        self._name = f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        self._path, self._process = Path(self._name).absolute(), os.getpid()
        self._events: list[Event] | None = []
        """None once the file is written."""

    @contextmanager
    def recording(self, name: str) -> Iterator[None]:
        """Adds an event for the block, and one for each tile that a TimedSession runs in it."""
        events = self._events
        if events is None or len(events) >= MAX_EVENTS:
            yield
            return
        plans: list[TimedPlan] = []
        start, token = time.perf_counter_ns(), _timed_plans.set(plans)
        try:
            yield
        finally:
            _timed_plans.reset(token)
        events += list(self._events_of(name, TimedRun(start, plans, time.perf_counter_ns())))

    def finish(self) -> str:
        """Writes the file, and returns its name, or "" the next time and in a forked child."""
        events, self._events = self._events, None
        if events is None or os.getpid() != self._process:
            return ""
        try:
            self._path.write_text("[\n" + ",\n".join(map(json.dumps, events)) + "\n]\n")
        except OSError as error:
            self._events = events
            message = f"cannot write the profile {self._path}: {error.strerror}"
            raise also(Fail, InputError(message)) from error
        return self._name

    def _events_of(self, name: str, run: TimedRun) -> Iterator[Event]:
        """Times are whole microseconds from the start of the profile."""
        start, shared = (run.start - self._origin) / 1e3, {"ph": "X", "pid": self._process}
        for bar in chrome_trace(run)["traceEvents"]:
            if bar["ph"] == "X":
                yield shared | {
                    "cat": "Node",
                    "name": f"{bar['name']}_kernel_time",
                    "tid": bar["tid"],
                    "ts": round(start + bar["ts"]),
                    "dur": round(bar["dur"]),
                    "args": {"op_name": bar["cat"], "provider": CPU, **bar["args"]},
                }
        yield shared | {
            "cat": "Session",
            "name": name,
            "tid": threading.get_native_id(),
            "ts": round(start),
            "dur": round((run.stop - run.start) / 1e3),
            "args": {},
        }
