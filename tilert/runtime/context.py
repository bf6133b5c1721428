"""What goes with one run besides its data: timeout, progress, timings and errors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from time import monotonic, perf_counter_ns
from traceback import format_exception

from tilert.errors import InputError, MemoryLimitError, RunTimeout, TilertError, WorkerError
from tilert.host import disk_backed_folder
from tilert.runtime.executor import TileFailure, Timing
from tilert.runtime.memory import MemoryBlock
from tilert.runtime.ports import MemoryMap
from tilert.runtime.program import Program
from tilert.scheduler.plan import Plan

LONGEST_WAIT = 1e6
"""The most seconds that one wait lasts. System calls take no more than 2**31 milliseconds."""

_is_cancelled: ContextVar[Callable[[], bool] | None] = ContextVar("is_cancelled", default=None)


class RunCancelled(RunTimeout):
    """Another thread has asked for a run to end. It ends as it would at its timeout."""


@contextmanager
def cancelled_when(is_cancelled: Callable[[], bool]) -> Iterator[None]:
    """Runs that begin in the block ask this function now and then, and may raise RunCancelled."""
    token = _is_cancelled.set(is_cancelled)
    try:
        yield
    finally:
        _is_cancelled.reset(token)


@dataclass
class TimedPlan:
    """The timings of one run of one plan. Times are from `time.perf_counter_ns`."""

    plan: Plan
    start: int
    stop: int
    timings: list[list[Timing]]
    """A list for each worker of the calls that it made, or one list if the caller made them."""
    fetched: int = field(default_factory=perf_counter_ns)
    """When the workers' timings had arrived. An untimed run would have gone on at `stop`."""


@dataclass
class RunContext:
    """The options and the clock of one call of `Session.run`, shared by all its segments."""

    timeout: float | None = None
    """The seconds that the run may take, counted from `started`. None is no limit."""
    timed_plans: list[TimedPlan] | None = None
    """If this is a list, every kernel call is timed, and each plan that runs adds an entry."""
    progress: Callable[[int, int], object] | None = None
    """A function that is called now and then with the work done and the total work of the plan that
    is running, both in estimated microseconds."""
    spill_dir: Path | None = None
    started: float = field(default_factory=monotonic)
    is_cancelled: Callable[[], bool] | None = None

    @classmethod
    def of_caller(cls, timeout: float | None) -> "RunContext":
        """The context of a run that begins now, and that `cancelled_when` applies to."""
        return cls(timeout, is_cancelled=_is_cancelled.get())

    def is_plain(self) -> bool:
        """Whether the run has no timeout, and is neither timed nor watched."""
        return self.timeout is None and self.timed_plans is None and self.progress is None

    def remaining(self) -> float | None:
        """The seconds left, or None without a timeout. Raises RunTimeout once they have run out."""
        if self.is_cancelled and self.is_cancelled():
            raise RunCancelled("the run was cancelled")
        if self.timeout is None:
            return None
        if (left := self.started + self.timeout - monotonic()) <= 0:
            raise self.expired()
        return min(left, LONGEST_WAIT)

    def report(self, program: Program, finished_tiles: int) -> None:
        """Tells `progress` that the program's first `finished_tiles` tiles are done."""
        if self.progress:
            self.progress(*program.executable.work_done(int(finished_tiles)))

    def shared_out(self, seconds: Sequence[float]) -> list["RunContext"]:
        """A context for each of several plans that take so long. They report as one."""
        edges = [round(1e6 * x) for x in accumulate(seconds, initial=0)]

        def report(first: int, last: int, done: int, total: int) -> None:
            if self.progress:
                self.progress(first + (last - first) * done // max(total, 1), edges[-1])

        return [replace(self, progress=partial(report, *pair)) for pair in pairwise(edges)]

    def spill_file(self, nbytes: int) -> MemoryBlock:
        """A new temporary file, mapped, for tensors that exceed the memory limit."""
        return MemoryBlock.on_disk(nbytes, self.spill_dir or disk_backed_folder())

    def spill_file_for(self, program: Program, layout: MemoryMap) -> MemoryBlock:
        """The file of one run. If there is no room for it, the error says what fills it."""
        try:
            return self.spill_file(layout.disk_bytes)
        except MemoryLimitError as error:
            raise MemoryLimitError(f"{error} {program.largest_on_disk(layout)}") from error

    def expired(self) -> RunTimeout:
        """The error to raise when the timeout has passed."""
        return RunTimeout(f"the run did not finish within its timeout of {self.timeout:g} s")


def explain(failure: TileFailure) -> TilertError:
    """The error that the user gets when a kernel raises."""
    cause = failure.__cause__
    if isinstance(cause, InputError):
        return InputError(f"{failure.label}: {cause}")
    if isinstance(cause, MemoryError):
        return MemoryLimitError(f"{failure.label} ran out of memory: {cause}")
    return WorkerError(f"{failure.label} failed:\n{''.join(format_exception(cause)).rstrip()}")
