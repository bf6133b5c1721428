"""What the caller wants of one run, besides its outputs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic, perf_counter_ns
from traceback import format_exception

from tilert.errors import InputError, MemoryLimitError, RunTimeout, TilertError, WorkerError
from tilert.host import disk_backed_folder
from tilert.runtime.executor import TileFailure, Timing
from tilert.runtime.memory import MemoryBlock
from tilert.runtime.program import Program
from tilert.scheduler.plan import Plan

LONGEST_WAIT = 1e6
"""Seconds. System calls take no more than 2**31 milliseconds."""


@dataclass
class TimedPlan:
    """One run of one plan, timed. Times are `time.perf_counter_ns`."""

    plan: Plan
    start: int
    stop: int
    timings: list[list[Timing]]
    """The calls that each worker made; one lane if the caller computed."""
    fetched: int = field(default_factory=perf_counter_ns)
    """When the timings had been fetched. An untimed run would have gone on at `stop`."""


@dataclass
class RunContext:
    timeout: float | None = None
    timed_plans: list[TimedPlan] | None = None
    """If set, every call is timed, and each plan that runs adds an entry."""
    progress: Callable[[int, int], object] | None = None
    """Called now and then with the work that is done and the total, for each plan that runs."""
    spill_dir: Path | None = None
    started: float = field(default_factory=monotonic)

    def remaining(self) -> float | None:
        """The seconds left. Raises RunTimeout if there are none."""
        if self.timeout is None:
            return None
        if (left := self.started + self.timeout - monotonic()) <= 0:
            raise self.expired()
        return min(left, LONGEST_WAIT)

    def report(self, program: Program, finished_tiles: int) -> None:
        if self.progress:
            self.progress(*program.work_done(int(finished_tiles)))

    def spill_file(self, nbytes: int) -> MemoryBlock:
        return MemoryBlock.on_disk(nbytes, self.spill_dir or disk_backed_folder())

    def expired(self) -> RunTimeout:
        return RunTimeout(f"the run did not finish within its timeout of {self.timeout:g} s")


def explain(failure: TileFailure) -> TilertError:
    """The error that the user gets when a kernel raises."""
    cause = failure.__cause__
    if isinstance(cause, InputError):
        return InputError(f"{failure.label}: {cause}")
    if isinstance(cause, MemoryError):
        return MemoryLimitError(f"{failure.label} ran out of memory: {cause}")
    return WorkerError(f"{failure.label} failed:\n{''.join(format_exception(cause)).rstrip()}")
