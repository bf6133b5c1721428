"""`tilert verify`: compares a tiled run with the serial reference."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated

from typer import Exit, Option

from tilert import reference
from tilert.cli.console import FAILED, counted, describe_executor, show
from tilert.cli.differences import compare, explain
from tilert.cli.inputs import Workload
from tilert.cli.options import Execution, Loading, Scaling
from tilert.model.base import Model
from tilert.runtime.ports import Input

TOLERANCE = 1e-4
RANDOM_TOLERANCE = 1e-3
"""On noise, a trained network amplifies rounding: any float32 engine is off by up to 2e-4."""


def verify(
    *,
    given: Workload,
    tolerance: Annotated[
        float | None,
        Option(
            min=0,
            help="The allowed error, as a share of the largest value. "
            "Default: 1e-4; 1e-3 on random inputs.",
        ),
    ] = None,
    scaling: Scaling,
    loading: Loading,
    execution: Execution,
) -> None:
    """Check a tiled run against a slow reference in float64.

    If they differ, it names the first node that does.
    """
    if tolerance is None:
        tolerance = TOLERANCE if given.files else RANDOM_TOLERANCE
    check(*given.open(loading, scaling), execution, tolerance)


def check(
    model: Model, inputs: Mapping[str, Input], execution: Execution, tolerance: float = TOLERANCE
) -> None:
    """Prints the verdict, and exits if it is bad."""
    seed = execution.seed or 0  # Both must draw the same random numbers.
    with replace(execution, seed=seed).session(model) as session:
        actual, plan = session.run(inputs), session.plan(inputs)
        executor = describe_executor(plan, execution.workers)
        show(f"{counted(plan.tiles, 'tile')}, computed by {executor}")
        expected = reference.run(model, inputs, seed=seed)
        found = {name: compare(actual[name], expected[name], tolerance) for name in expected}
        for name, difference in found.items():
            verdict = "differs from" if difference.is_wrong else "matches"
            show(f'"{name}" {verdict} the reference: {difference.words}')
        if any(difference.is_wrong for difference in found.values()):
            is_fault, explanation = explain(model, session, inputs, tolerance, seed)
            show(explanation)
            if is_fault:
                raise Exit(FAILED)
