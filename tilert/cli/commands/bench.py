"""`tilert bench`: times a model with each number of workers."""

from collections.abc import Mapping
from dataclasses import replace
from statistics import median
from time import perf_counter
from typing import Any

from tilert.cli.console import counted, say, show_table
from tilert.cli.inputs import Workload
from tilert.cli.options import Execution, Loading, Runs, Scaling
from tilert.host import usable_cores
from tilert.runtime.ports import Input


def bench(
    *, given: Workload, runs: Runs = 10, scaling: Scaling, loading: Loading, execution: Execution
) -> None:
    """Print time and speed-up by worker count.

    --workers is the most to try; by default, the usable cores.
    """
    show_scaling(*given.open(loading, scaling), execution, runs)


def worker_counts(most: int) -> list[int]:
    """0, then the powers of two up to `most`, and `most` itself."""
    return sorted({0, most, *(1 << power for power in range(most.bit_length()))})


def show_scaling(model: Any, inputs: Mapping[str, Input], execution: Execution, runs: int) -> None:
    """Prints a table of times by worker count, up to `execution.workers`.

    A time goes from the call to the returned arrays.
    """
    cores = usable_cores()
    say(f"timing {counted(runs, 'run')} for each worker count, on {counted(cores, 'usable core')}")
    measured = {}
    for workers in worker_counts(cores if execution.workers is None else execution.workers):
        with replace(execution, workers=workers).session(model) as session:
            times = []
            for _ in range(1 + runs):
                start = perf_counter()
                session.run(inputs)
                times.append(1000 * (perf_counter() - start))
            measured[workers] = session.plan(inputs), median(times[1:]), min(times[1:])
    _, serial, _ = measured.get(1, measured[0])
    rows = [
        (
            *(workers, plan.tiles),
            *(f"{typical:.2f}", f"{best:.2f}", f"{serial / typical:.2f}"),
            f"{serial / typical / workers:.0%}" if workers else "",
        )
        for workers, (plan, typical, best) in measured.items()
    ]
    say(f"with {measured[0][0].kernels} kernels")
    show_table(("workers", "tiles", "median ms", "best ms", "speed-up", "efficiency"), rows)
