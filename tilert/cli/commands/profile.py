"""`tilert profile`: prints the time that each node of a model takes."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tilert.cli.console import say, show
from tilert.cli.inputs import Workload
from tilert.cli.options import Execution, Loading, Runs, Scaling


def profile(
    *,
    json: Annotated[bool, Option("--json", help="Print JSON in place of the table.")] = False,
    trace: Annotated[
        Path | None,
        Option(metavar="FILE", dir_okay=False, help="Also write a Chrome trace of one run."),
    ] = None,
    given: Workload,
    runs: Runs = 10,
    scaling: Scaling,
    loading: Loading,
    execution: Execution,
) -> None:
    """Print where the time goes, node by node."""
    model, inputs = given.open(loading, scaling)
    with execution.session(model) as session:
        result = session.profile(inputs, runs=runs)
    show(result.to_json() if json else result)
    if trace:
        result.save_trace(trace)
        say(f"wrote {trace}; Perfetto and chrome://tracing open it")
