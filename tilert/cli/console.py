"""Prints for the command: results to stdout, and all else to stderr.

No text is ever taken for markup, and control characters are escaped.
"""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tilert.scheduler.plan import Plan, printable

FAILED = 1
"""The exit code for a run or a check that failed."""
BAD_CALL = 2
"""The exit code for a bad argument or file."""


def show(result: object = "") -> None:
    print(_escaped(result), flush=True)


def say(remark: object) -> None:
    print(_escaped(remark), file=sys.stderr, flush=True)


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]], left: int = 0) -> None:
    """The first `left` columns are aligned to the left, and the others to the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index < left else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    Console().print(table)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def describe_executor(plan: Plan, workers: int | None) -> str:
    """Like "native kernels in 2 worker processes". A default run need not wait for their start."""
    place = counted(plan.workers, "worker process") if plan.workers else "this process"
    place = f"up to {place}" if plan.workers and workers is None else place
    return f"{'NumPy' if plan.kernels == 'numpy' else plan.kernels} kernels in {place}"


def _escaped(text: object) -> str:
    return "\n".join(map(printable, str(text).split("\n")))
