"""Tells the caller how far a run has come, through a function or a bar on the terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from tilert.errors import InputError

Report: TypeAlias = Callable[[int, int], object]
"""A function of the work that is done and the total work, both in estimated microseconds."""


class ProgressTotal:
    """A Report that adds up the plans of one run, so that `done` never goes back.

    The total grows with each plan, since a later segment is not known until its turn comes.
    """

    def __init__(self, report: Report) -> None:
        self._report = report
        self._earlier = self._total = 0

    def start_plan(self) -> None:
        """Counts all the work so far as done, before the next plan starts to report."""
        self._earlier = self._total

    def __call__(self, done: int, total: int) -> None:
        self._total = self._earlier + total
        self._report(self._earlier + done, self._total)


@contextmanager
def reporting(progress: Any) -> Iterator[ProgressTotal | None]:
    """Turns a run's `progress` argument into a ProgressTotal, or None if nothing is to be shown."""
    if callable(progress):
        yield ProgressTotal(progress)
    elif progress is not None and not isinstance(progress, bool):
        raise InputError(f"progress must be True or a function of (done, total), not {progress!r}")
    elif progress and sys.stderr and sys.stderr.isatty():
        with _bar() as report:
            yield ProgressTotal(report)
    else:
        yield None


@contextmanager
def _bar() -> Iterator[Report]:
    """Draws a progress bar on standard error, and removes it at the end."""
    from rich import progress
    from rich.console import Console

    columns = (
        *(progress.BarColumn(), progress.TaskProgressColumn()),
        *(progress.TimeElapsedColumn(), "so far,", progress.TimeRemainingColumn(), "left"),
    )
    console = Console(stderr=True)
    with progress.Progress(
        *columns, console=console, refresh_per_second=4, transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
