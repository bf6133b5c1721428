"""`tilert profile`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tilert.cli.console import say, show
from tilert.cli.options import Execution, Files, Loading, ModelPath, Runs, Scaling, Shapes
from tilert.predict.feeds import gather


def profile(
    model: ModelPath,
    files: Files = None,
    *,
    json: Annotated[bool, Option("--json", help="Print JSON in place of the table.")] = False,
    trace: Annotated[
        Path | None,
        Option(metavar="FILE", dir_okay=False, help="Also write a Chrome trace of one run."),
    ] = None,
    shapes: Shapes = None,
    runs: Runs = 10,
    scaling: Scaling,
    loading: Loading,
    execution: Execution,
) -> None:
    """Print where the time goes, node by node."""
    adapted, inputs = gather(loading.open(model), files, scaling, shapes)
    with execution.session(adapted) as session:
        result = session.profile(inputs, runs=runs)
    show(result.to_json() if json else result)
    if trace:
        result.save_trace(trace)
        say(f"wrote {trace}; Perfetto and chrome://tracing open it")
